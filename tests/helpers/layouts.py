"""Writes one set of images in every layout. A set is `{split: [(class, file name, bytes)]}`."""

import gzip
import hashlib
import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

from helpers.configs import tiny_config
from helpers.images import picture, saved
from vitkiln.data import build_loader

WNIDS = ["n01440764", "n02084071", "n15075141"]  # The second is in ImageNet-22k only.
WNIDS_1K = {"n01443537": 1, "n02105056": 224, "n15075141": 999}
# A name with control characters, and how messages must show it.
ODD, SHOWN = "a\nforged\x1b[2J\r\x9b\u2028", r"a\nforged\x1b[2J\r\x9b\u2028"


def encoded(seed, format="JPEG"):
    return saved(Image.fromarray(picture(seed)), format)


JPEG, VAL_JPEG = encoded(0), encoded(1)


def distinct(files):
    """Appends each image's name to its bytes, so that none is a copy of another. Decoders ignore what is appended."""
    return {
        name: data + name.encode() if name.lower().endswith((".jpg", ".jpeg", ".png", ".webp")) else data
        for name, data in files.items()
    }


def image_set(classes=tuple(WNIDS_1K)):
    train = [
        (name, f"{name}_{number}.JPEG", encoded([row, number]))
        for row, name in enumerate(classes)
        for number in (7, 10, 3)
    ]
    val = [
        (classes[row], f"ILSVRC2012_val_{place:08}.JPEG", encoded(place)) for place, row in enumerate((2, 0, 2, 1), 1)
    ]
    return {"train": train, "val": val}


def tar_bytes(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zip_bytes(files, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def by_class(images, prefix=""):
    return {f"{prefix}{label}/{name}": data for label, name, data in images}


def flat(images, prefix=""):
    return {prefix + name: data for _, name, data in images}


def per_class(images, pack, suffix):
    return {label + suffix: pack(flat(each for each in images if each[0] == label)) for label, _, _ in images}


def number_of(images, label):
    return WNIDS_1K.get(label, sorted({each for each, _, _ in images["train"]}).index(label))


def folder(images):
    return by_class(images["train"], "train/") | by_class(images["val"], "Validation/")


def tar(images):
    return {
        "train.tar": tar_bytes(by_class(images["train"], "./train/")),
        "val.tar": tar_bytes(by_class(images["val"])),
    }


def devkit(images):
    wnids = sorted({label for label, _, _ in images["train"]}, reverse=True)  # Its ids are not in wnid order.
    meta = io.BytesIO()
    rows = [(place, wnid, "words", "gloss", 0) for place, wnid in enumerate(wnids, 1)]
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    savemat(meta, {"synsets": np.array(rows, fields)})
    truth = "".join(f"{wnids.index(label) + 1}\n" for label, _, _ in images["val"]).encode()
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    return {
        "ILSVRC2012_devkit_t12.tar.gz": gzip.compress(
            tar_bytes({f"ILSVRC2012_devkit_t12/data/{name}": data for name, data in files.items()})
        )
    }


def ilsvrc(images):
    train, val = tar_bytes(per_class(images["train"], tar_bytes, ".tar")), tar_bytes(flat(images["val"][::-1]))
    return {"ILSVRC2012_img_train.tar": train, "ILSVRC2012_img_val.tar": val} | devkit(images)


def half_unpacked(images):
    train = {f"train/{name}": data for name, data in per_class(images["train"], tar_bytes, ".tar").items()}
    return train | flat(images["val"], "val/") | devkit(images)


def kaggle(images):
    rows = "".join(f"{name[:-5]},{label} 1 2 30 40 {label} 5 6 7 8 \n" for label, name, _ in images["val"])
    files = by_class(images["train"], "ILSVRC/Data/CLS-LOC/train/") | flat(images["val"], "ILSVRC/Data/CLS-LOC/val/")
    return files | {"LOC_val_solution.csv": "ImageId,PredictionString\n" + rows}


def swin_zip(images):
    return {
        "train.zip": zip_bytes(by_class(images["train"]), zipfile.ZIP_DEFLATED),
        "val.zip": zip_bytes(flat(images["val"])),
        "train_map.txt": "".join(f"{label}/{name}\t{number_of(images, label)}\n" for label, name, _ in images["train"]),
        "val_map.txt": "".join(f"{name}\t{number_of(images, label)}\n" for label, name, _ in images["val"]),
    }


def plain_zip(images):
    return {f"{split}.zip": zip_bytes(by_class(each, f"{split}/")) for split, each in images.items()}


def shard(images, some, suffix=".cls"):
    files = {}
    for label, name, data in some:
        name = name if name.startswith(("n", "ILSVRC")) else f"{label}/{name}"
        files |= {name: data, name[:-5] + suffix: str(number_of(images, label) if suffix == ".cls" else label).encode()}
    return tar_bytes(files)


def webdataset(images):
    return {
        f"set-{split}-{part:04}.tar": shard(images, each[part::2]) for split, each in images.items() for part in (0, 1)
    }


def webdataset_folders(images):
    return {
        f"{split}/{part}.tar": shard(images, each[part::2], ".txt") for split, each in images.items() for part in (0, 1)
    }


def csv_list(images):
    lists = {
        f"{split}.csv": "path,label\n" + "".join(f"all/{name},{label}\n" for label, name, _ in each)
        for split, each in images.items()
    }
    return lists | flat(images["train"] + images["val"], "all/")


def caffe_list(images):
    val = "".join(f"{name} {number_of(images, label)}\n" for label, name, _ in images["val"])
    train = "".join(f"images/{label}/{name} {number_of(images, label)}\n" for label, name, _ in images["train"])
    return by_class(images["train"], "images/") | flat(images["val"], "val/") | {"train.txt": train, "val.txt": val}


def tinyvit_22k(images):
    names = "".join(f"{name[:-5]}\n" for _, name, _ in images["train"])
    return per_class(images["train"], zip_bytes, ".zip") | {"in22k_image_names.txt": names}


def tars_22k(images):
    (label, name, data), *others = images["train"]
    return per_class([(label, name, gzip.compress(data)), *others], tar_bytes, ".tar")


def folders_22k(images):
    return by_class(images["train"])


LAYOUTS = [
    folder,
    tar,
    ilsvrc,
    half_unpacked,
    kaggle,
    swin_zip,
    plain_zip,
    webdataset,
    webdataset_folders,
    csv_list,
    caffe_list,
]
LAYOUTS_22K = [tinyvit_22k, tars_22k, folders_22k]


def datasets(root, *settings):
    return build_loader(tiny_config(root, *settings))[:2]


def contents(dataset):
    return [(image.tobytes(), label) for image, label in dataset]


def file_names(dataset):
    return {Path(dataset.source.index.name(index)).name for index in range(len(dataset))}


def digests(dataset):
    """Of a set of plain files: each one's hash, sorted."""
    return sorted(hashlib.sha1(Path(dataset.name(index)).read_bytes()).hexdigest() for index in range(len(dataset)))


def labels(dataset):
    return dataset.labels_of(np.arange(len(dataset))).tolist()


def expected(images, label_of):
    return [(np.array(Image.open(io.BytesIO(data))).tobytes(), label_of[label]) for label, _, data in sorted(images)]
