"""Disks, caches and archives that fail or change, and files that are passed over."""

import errno
import fcntl
import itertools
import os
import re
import subprocess
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from helpers import layouts
from helpers.configs import tiny_config
from helpers.images import write_folders
from helpers.layouts import contents, datasets, encoded, image_set, tar_bytes, write, zip_bytes
from helpers.processes import environment
from helpers.runs import train
from vitkiln.data import build_loader
from vitkiln.data.labels.class_names import labels_in
from vitkiln.data.sources.index import build_index
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError

JPEG = encoded(0)


@pytest.mark.parametrize("pack", [None, tar_bytes, zip_bytes])
def test_avif_counts_and_skipped_files_are_counted_at_every_start(tmp_path, caplog, pack):
    files = {"a/1.jpg": JPEG, "b/1.avif": encoded(1, "AVIF"), "c/1.HEIC": b"", "c/2.heic": b"", "a/notes.xml": b""}
    packed = (
        {f"train.{pack.__name__[:3]}": pack(files)} if pack else {f"train/{name}": data for name, data in files.items()}
    )
    for _ in ("cold", "warm"):
        caplog.clear()
        root = write(tmp_path, packed | {"val/a/1.jpg": encoded(2)}) if _ == "cold" else tmp_path
        train = datasets(root, {"DATA.ALLOW": "partial_train"})[0]
        assert (train.classes, len(contents(train))) == (["a", "b"], 2)
        assert re.search(r"Skipped 3 files: 2 \.heic, 1 \.xml\..*Convert them", caplog.text)


@pytest.mark.parametrize("layout", [layouts.tar, layouts.plain_zip, layouts.webdataset])
def test_an_archive_replaced_during_a_run_stops_it_whatever_the_budget(tmp_path, layout):
    images = image_set(("ant", "bee", "cat"))
    config = tiny_config(write(tmp_path, layout(images)), {"DATA.MAX_BAD_IMAGES": 99, "DATA.DEBUG": True})
    loader = build_loader(config)[2]
    assert len(list(loader)) == 1
    time.sleep(0.02)  # File times are only as fine as the kernel's tick.
    write(tmp_path, layout({split: items[::-1] for split, items in images.items()}))
    with pytest.raises(DataError, match="has changed since this run indexed it"):
        list(loader)


@pytest.mark.parametrize(("failures", "readable"), [(2, True), (9, False)])
def test_a_read_error_is_retried_and_then_named(small_set, monkeypatch, failures, readable):
    train, read = datasets(small_set)[0], Source.read
    monkeypatch.setattr(time, "sleep", lambda _: None)
    for use in (train.raw, train.aspect, train.__getitem__):
        errors = [OSError(errno.EIO, "Input/output error")] * failures
        monkeypatch.setattr(Source, "read", MagicMock(side_effect=[*errors, read(train.source, 0)]))
        with nullcontext() if readable else pytest.raises(DataError, match="Input/output error, on 4 attempts"):
            use(0)


def test_copies_of_the_data_at_one_path_keep_their_own_index(tmp_path, monkeypatch):
    for machine in ("first", "second"):
        write_folders(tmp_path / machine)
        time.sleep(0.02)
    builds = MagicMock(side_effect=build_index)
    monkeypatch.setattr("vitkiln.data.sources.source.build_index", builds)
    for machine in ("first", "second") * 2:
        monkeypatch.setattr("socket.gethostname", machine.lower)
        (tmp_path / "local").unlink(missing_ok=True)
        (tmp_path / "local").symlink_to(machine)
        datasets(tmp_path / "local")
    assert builds.call_count == 4  # Two splits on two machines.


def test_a_cache_or_folder_that_cannot_be_written_or_locked_says_what_to_do(small_set, tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"No space left.*VITKILN_CACHE"):
        patch.setattr(os, "fsync", MagicMock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        datasets(small_set)
    monkeypatch.setattr(fcntl, "lockf", MagicMock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with pytest.raises(DataError, match=r"no working locks.*VITKILN_CACHE"):
        datasets(small_set)
    with pytest.raises(SystemExit, match=r"naflexvit/default/\.lock has no working locks"):
        train(small_set, tmp_path)


def test_accents_in_an_ascii_locale(tmp_path):
    rows = "café/é.jpg,café\ntea/1.jpg,thé\n"
    write(tmp_path, {"café/é.jpg": JPEG, "tea/1.jpg": JPEG, "train.csv": rows, "val/café/1.jpg": encoded(1)})
    ascii_only = {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "VITKILN_CACHE": str(tmp_path / "cache"),
    }
    program = f"""
from helpers.runs import *
train, val = build_loader(tiny_config({str(tmp_path)!r}))[:2]
print(train.fingerprint, train[0][1], val[0][1])
"""
    program = program.replace("from support import *", "from support import tiny_config; from data import build_loader")
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment() | ascii_only, text=True)
    assert printed.split() == [datasets(tmp_path)[0].fingerprint, "0", "0"]


def test_matching_numbered_classes_is_linear():
    comparisons = itertools.count()

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            next(comparisons)
            return super().__eq__(other)

    names = [Name(number) for number in range(2000)]
    source = SimpleNamespace(classes=names, index=SimpleNamespace(numbers=list(range(2000))), origin="")
    assert labels_in(names, source, source) == list(range(2000))
    assert next(comparisons) < 20 * 2000
