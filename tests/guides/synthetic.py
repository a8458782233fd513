"""Small synthetic stand-ins for the photos, data sets and models that the pages name."""

import gzip
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from guides.shapes import FLOWERS, GARMENTS
from PIL import Image

from helpers import layouts
from helpers.configs import words
from helpers.images import picture
from vitkiln.config import load_config
from vitkiln.models import build_model

COLOURS = dict(zip(FLOWERS, ["white", "yellow", "red", "green", "blue"], strict=True))


def photo(path, looks_like="daisy"):
    """Write a picture that depends on its path, tinted in the colour of a class."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(picture(zlib.crc32(bytes(path))))
    Image.blend(image, Image.new("RGB", image.size, COLOURS[looks_like]), 0.6).save(path)


def photos(folder, count, first=0):
    """Write photos without labels."""
    for number in range(first, first + count):
        photo(f"{folder}/{number:04}.jpg", FLOWERS[number % 5])


def class_folders(folder, counts, prefix=lambda number: ""):
    """Write `counts` photos of each flower. The second looks like the next class, so that any model makes mistakes."""
    for label, name in enumerate(FLOWERS):
        for number in range(counts if isinstance(counts, int) else counts[label]):
            looks_like = FLOWERS[(label + 1) % 5] if number == 1 else name
            photo(f"{folder}/{name}/{prefix(number)}{zlib.crc32(f'{folder}{name}{number}'.encode())}.jpg", looks_like)


def flowers(folder="flowers", train=7, val=3):
    class_folders(f"{folder}/train", train)
    class_folders(f"{folder}/val", val)


def new_photos():
    """Write the three photos that the pages on using a model name."""
    for name in ("10386525005_fd0b7d6c55_n", "10555826524_423eb8bf71_n", "10686568196_b1915544a8"):
        photo(f"new/{name}.jpg")


def rows(cells, count, first=100):
    """Return a table's rows. `cells(number, flower)` gives what follows each file's name."""
    return "".join(f"{n:04}.jpg,{cells(n, FLOWERS[n % 5])}\n" for n in range(first, first + count))


def photos_of(table):
    """Write a photo for each row of the table, into `images/` beside it."""
    for row in Path(table).read_text().splitlines()[1:]:
        name, label, *_ = row.split(",")
        photo(Path(table).parent / "images" / name, label if label in FLOWERS else "daisy")


def imagenet(folder="data/imagenet"):
    """Write nine training and four validation images, in the archives of the ImageNet download."""
    layouts.write(Path(folder), layouts.ilsvrc(layouts.image_set()))


def fashion_archives(folder="archives"):
    """Write Fashion-MNIST's four files, with noise for images. Return the flag that has the script read them."""
    Path(folder).mkdir()
    rng = np.random.default_rng(0)
    for split, count in (("train", 260), ("t10k", 40)):
        pixels, labels = rng.bytes(count * 28 * 28), bytes(number % 10 for number in range(count))
        Path(folder, f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        Path(folder, f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    return f"--source {folder}"


def text_tower(folder):
    """Write a tiny untrained BERT. transformers takes a folder before the hub's model of the same name."""
    from transformers import BertConfig, BertModel, BertTokenizerFast

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GARMENTS]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(folder)
    Path(folder, "vocab.txt").write_text("\n".join(tokens))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)


def clip_teacher(weights, config):
    """Write a tiny untrained model in place of TinyViT's teacher, and its config."""
    Path(config).write_text(
        "BASE: teacher/clip_vit_large14_22k.yaml\n"
        "MODEL: {TIMM: {ARGS: {embed_dim: 32, depth: 1, num_heads: 2}}}\n"
        "DATA: {IMG_SIZE: 56}\n"
    )
    model = build_model(load_config(config, words({"MODEL.NUM_CLASSES": 21841})))
    torch.save({"model": model.state_dict()}, weights)


def small_dev_shm():
    """Make this process see Docker's default of 64 MiB in /dev/shm."""
    real = shutil.disk_usage
    shutil.disk_usage = lambda path: real(path)._replace(free=2**26) if str(path) == "/dev/shm" else real(path)
