"""What makes two jobs the same, so that one may replace the other's result, and how `predict` and `embed` end."""

import hashlib
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from vitkiln.config import config_values, saved_values
from vitkiln.data.loading.loader import EvalLoader
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.probe.probing import Probing
from vitkiln.utils.distributed import from_all_ranks, rank, wait_for_slow_start
from vitkiln.utils.errors import unreadable_images
from vitkiln.utils.run_files import Maker, write_result
from vitkiln.utils.storage.places import with_urls

_BACKBONE_KEYS = ("MODEL.TYPE", "MODEL.NAME", "MODEL.FACTORY", "MODEL.TIMM.NAME", "MODEL.TRANSFORMERS.NAME")
_DATA_KEYS = ("DATA.FACTORY", "DATA.TABLE.TRAIN", "DATA.TABLE.LABEL_COLUMN", "DATA.FOLD")


def maker_from_model(args: Namespace, trained: TrainedModel) -> Maker:
    """Identify a job by its command, its inputs, and the model's run.

    A run's folder may have been emptied and used for other data, so the data that it was trained on counts too.
    """
    trained_on = saved_values(trained.run.get("config")).get("DATA.DATA_PATH")
    inputs = [os.path.abspath(os.path.expanduser(path)) for path in args.paths]
    return Maker(_digest(args.command, _run_of(trained.origin), trained_on), inputs)


def maker_from_backbone(command: str, probing: Probing) -> Maker:
    values, weights = config_values(probing.config), probing.pretrained and _run_of(probing.pretrained.origin)
    keys = [values[name] for name in (*_BACKBONE_KEYS, *_DATA_KEYS)]
    return Maker(_digest(command, weights, _location(values["DATA.DATA_PATH"]), keys))


def _run_of(weights: str) -> str:
    """Return where the weights are. All checkpoints of a run stand for that run."""
    folder, _, name = (location := _location(weights)).rpartition("/")
    return folder if Path(name).match("ckpt_*.pth") else location


def _location(name: str) -> str:
    """Return a path that is the same from any working folder. A URL or a model's name stays as it is."""
    name = with_urls(name)
    return os.path.realpath(name) if os.path.exists(name) else name


def _digest(*facts: object) -> str:
    """Hash the facts. A result may be handed to others, so its record does not show where the model was."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def fail_if_unreadable(loader: EvalLoader, tolerated: int = 0) -> None:
    """Raise if more images were unreadable than are `tolerated`.

    Every rank must call this. None ends before the first has written its result, since torchrun would kill that.
    """
    wait_for_slow_start()
    messages = {index: message for of_rank in from_all_ranks(loader.bad_images) for index, message in of_rank.items()}
    if len(messages) > tolerated:
        raise unreadable_images(messages, len(loader.dataset))


@contextmanager
def open_output(path: Path, maker: Maker, overwrite: bool) -> Iterator[BinaryIO]:
    """Open the result's file on the first rank. Every rank must enter this. What the others write goes nowhere."""
    is_stream = path.exists() and not (path.is_file() or path.is_dir())  # Such as /dev/stdout or a pipe.
    if path.is_symlink() and not is_stream:
        path = path.resolve()
    with nullcontext() if is_stream else write_result(path.parent, [path.name], maker, overwrite) as drafts:
        target = drafts / path.name if drafts else path
        with open(target if rank() == 0 else os.devnull, "wb") as file:
            yield file
