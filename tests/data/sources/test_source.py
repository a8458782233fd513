"""Reading images from disks and archives that fail or change."""

import errno
import os
import time
import zipfile
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest

from helpers import layouts
from helpers.configs import tiny_config
from helpers.layouts import (
    JPEG,
    VAL_JPEG,
    contents,
    datasets,
    image_set,
    write,
    zip_bytes,
)
from vitkiln.data import DataError, build_loader
from vitkiln.data.sources.source import Source

pytestmark = pytest.mark.usefixtures("no_inspection")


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


def test_reading_keeps_no_file_open_and_parses_no_zip_directory(tmp_path, monkeypatch):
    write(
        tmp_path,
        {f"train/{number}.zip": zip_bytes({"1.jpg": JPEG}) for number in range(30)} | {"val/1/1.jpg": VAL_JPEG},
    )
    train, _ = datasets(tmp_path)
    monkeypatch.setattr(zipfile, "ZipFile", None)
    before = len(os.listdir("/dev/fd"))
    assert len(contents(train)) == 30
    assert len(os.listdir("/dev/fd")) <= before
