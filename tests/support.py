"""Small data sets, configs and real processes for the tests."""

import json
import math
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from processes import Process

from vitkiln.config import load_config
from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources.decode import Decoding, decode_region
from vitkiln.engine.checkpoint.files import write_checkpoint
from vitkiln.main import main
from vitkiln.models import build_model

ROOT = Path(__file__).resolve().parents[1]
TINY = str(ROOT / "tests" / "tiny.yaml")
NAFLEX = {"DATA.NAFLEX.ENABLED": True}
PLAIN = {"AUG.MIXUP": 0, "AUG.CUTMIX": 0, "AUG.REPROB": 0}


def picture(seed, height=None, width=None):
    """Smooth colour blobs with a little grain."""
    rng = np.random.default_rng(seed)
    height, width = height or int(rng.integers(48, 120)), width or int(rng.integers(48, 120))
    blobs = Image.fromarray(rng.integers(20, 236, (5, 5, 3), dtype=np.uint8)).resize((width, height), Image.BICUBIC)
    return (np.array(blobs) + rng.integers(-4, 5, (height, width, 3))).clip(0, 255).astype(np.uint8)


def write_folders(root, train=4, val=2, classes=("ant", "bee", "cat"), suffix=".jpg"):
    for part, (split, counts) in enumerate((("train", train), ("val", val))):
        for label, name in enumerate(classes):
            for number in range(counts if isinstance(counts, int) else counts[label]):
                (root / split / name).mkdir(parents=True, exist_ok=True)
                image = Image.fromarray(picture([part, label, number]))
                image.save(root / split / name / f"{name}_{part}{number:02}{suffix}", quality=90)
    return root


def words(*settings):
    return [str(word) for group in settings for pair in group.items() for word in pair]


def tiny_config(root, *settings):
    return load_config(TINY, words({"DATA.DATA_PATH": root}, *settings))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*args, ranks=1, script="main.py", launcher=()):
    """Through torchrun for several ranks, or with the flags `launcher`."""
    if ranks > 1:
        launcher = [f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    torchrun = ["-m", "torch.distributed.run", *launcher] if launcher else []
    return [sys.executable, *torchrun, str(ROOT / script), *map(str, args)]


def environment():
    return {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }


def launch(*args, ranks=1, script="main.py", fails=False):
    """Runs real processes and returns what they printed."""
    with started(*args, ranks=ranks, script=script) as process:
        assert (process.wait(240) != 0) == fails, process.output()
        return process.output()


def run_args(root, output, *settings):
    return ["--cfg", TINY, "--data-path", str(root), "--output", str(output), "--opts", *words({"SEED": 0}, *settings)]


def metrics(output, split):
    (path,) = Path(output).glob("*/*/metrics.jsonl")
    return [line for line in map(json.loads, path.read_text().splitlines()) if line["split"] == split]


def checkpoint(output, name):
    (path,) = Path(output).glob(f"*/*/{name}")
    return torch.load(path, weights_only=True)


def unpatch(samples, index, size):
    """One NaFlex sample as `[H, W, C]`, put together from its coordinates."""
    valid = samples["patch_valid"][index]
    coords, patches = samples["patch_coord"][index][valid], samples["patches"][index][valid]
    rows, columns = (coords.amax(0) + 1).tolist()
    patches = patches.reshape(len(coords), size, size, -1)
    image = torch.full((rows * size, columns * size, patches.shape[-1]), torch.nan)
    for (row, column), patch in zip(coords.tolist(), patches, strict=True):
        image[row * size : (row + 1) * size, column * size : (column + 1) * size] = patch
    return image


@contextmanager
def started(*args, ranks=1, script="main.py", launcher=(), env=None, preexec_fn=None, forks_ranks=True):
    """A run in the background, whose `output()` is what it has printed. Nothing of it outlives the block.

    Unless `forks_ranks`, torchrun starts a new interpreter for each rank, as it does for users.
    """
    arguments = command(*args, ranks=ranks, script=script, launcher=launcher)[1:]
    if arguments[0] == "-m" and forks_ranks:
        arguments[2:2] = ["--start-method=fork", "--run-path"]
    with tempfile.NamedTemporaryFile() as log:
        process = Process(arguments, env or environment(), log.name, preexec_fn)
        try:
            yield process
        finally:
            for pid in [*descendants(process.pid), process.pid] if process.poll() is None else []:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()


@contextmanager
def two_machines(folder, *arguments, restarts=0):
    """A torchrun agent for each list of arguments, each with its own cache, meeting as in scripts/slurm.sh."""
    launcher = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    launcher += ["--local-addr=127.0.0.1", f"--max-restarts={restarts}"]
    with ExitStack() as stack:
        caches = (environment() | {"VITKILN_CACHE": str(folder / f"cache{node}")} for node in (0, 1))
        yield [
            stack.enter_context(started(*args, launcher=launcher, env=own))
            for args, own in zip(arguments, caches, strict=True)
        ]


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.output()
        time.sleep(0.005)


def descendants(pid):
    """Children first, then theirs."""
    try:
        children = psutil.Process(pid).children()
    except psutil.NoSuchProcess:
        return []
    return [child.pid for child in children] + [each for child in children for each in descendants(child.pid)]


SGD = {"TRAIN.OPTIMIZER.NAME": "sgd", "TRAIN.BASE_LR": 3, "MODEL.DROP_PATH_RATE": 0, "TRAIN.EPOCHS": 1}


RESNET = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet"}


def train(root, output, *settings, flags=()):
    main([*flags, *run_args(root, output, *settings)])


def assert_same(first, second, **tolerance):
    torch.testing.assert_close(first, second, **(tolerance or {"rtol": 0, "atol": 0}))


TINY_VIT = {"MODEL.TYPE": "tiny_vit", "DATA.IMG_SIZE": 64, "MODEL.TINY_VIT.EMBED_DIMS": [8, 16, 16, 32],
            "MODEL.TINY_VIT.NUM_HEADS": [1, 2, 2, 4], "MODEL.TINY_VIT.DEPTHS": [1, 1, 2, 1]}  # fmt: skip


SWIN, SWINV2 = (
    {"MODEL.TYPE": kind.lower(), "DATA.IMG_SIZE": 64, f"MODEL.{kind}.EMBED_DIM": 12, f"MODEL.{kind}.WINDOW_SIZE": 4}
    for kind in ("SWIN", "SWINV2")
)


def decode_top(encoded, share):
    """That share of an image's rows, at full scale."""
    return decode_region(encoded, Decoding(), lambda _: Region(Box(height=share), math.inf, math.inf))[0]


TEACHER = {"DATA.IMG_SIZE": 64, "DATA.MEAN_AND_STD_TYPE": "clip", "MODEL.NAME": "teacher"}


def write_teacher(folder, classes, seed=0):
    """An untrained model whose head is scaled up, so that its output depends strongly on the view."""
    torch.manual_seed(seed)
    config = tiny_config("unused", TEACHER, {"MODEL.NUM_CLASSES": len(classes), "MODEL.RESUME": folder / "teacher.pth"})
    model = build_model(config)
    model.head.weight.data *= 40
    write_checkpoint(
        folder / "teacher.pth", {"model": model.state_dict(), "classes": list(classes), "epoch": 0, "step": 0}
    )
    (folder / "teacher.yaml").write_text(config.dump())
    return model.eval()


def brightness_gap(image, other):
    """The mean difference in grey levels. Shards of pixels keep brightness exactly, and colour at half the size."""
    grey = [np.array(Image.fromarray(np.array(side)).convert("L"), int) for side in (image, other)]
    return np.abs(grey[0] - grey[1]).mean()
