"""The cache of indexes."""

import errno
import fcntl
import os
import pickle
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import MagicMock

import pytest

from helpers.layouts import (
    datasets,
    write,
)
from helpers.runs import train
from vitkiln.data import DataError
from vitkiln.data.sources import index, source
from vitkiln.data.sources.entries import Entry
from vitkiln.data.sources.identity import with_ids
from vitkiln.data.sources.index import build_index, cached_index, index_path
from vitkiln.data.sources.layouts import folders_listing
from vitkiln.data.sources.source import open_source


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    monkeypatch.setattr(source, "build_index", counter := MagicMock(side_effect=build_index))
    return counter


def opened(folder):
    return open_source(folders_listing([folder]))


def test_the_index_is_cached_outside_the_data_and_rebuilt_when_stale_or_damaged(tmp_path, cache, builds):
    root = write(tmp_path / "set", {"a/1.jpg": "1", "b/deep/2.jpg": "2"})
    before = sorted(root.rglob("*"))

    def images_and_builds():
        builds.reset_mock()
        split = opened(root)
        return b"".join(map(split.read, range(len(split)))), builds.call_count

    assert [images_and_builds(), images_and_builds()] == [(b"12", 1), (b"12", 0)]
    assert sorted(root.rglob("*")) == before
    time.sleep(0.02)  # File times are only as fine as the kernel's tick.
    write(root, {"b/deep/3.jpg": "3"})
    assert images_and_builds() == (b"123", 1)
    (path,) = cache.glob("index-*[!k]")
    for damage in (lambda data: data[:40] + b"\xff" + data[41:], lambda data: data[:-9], lambda data: b""):
        path.write_bytes(damage(path.read_bytes()))
        assert images_and_builds() == (b"123", 1)


def build_slowly(log):
    def build(_):
        with open(log, "a") as file:
            file.write("built\n")
        time.sleep(0.3)  # So that the others come while it is being built.
        return build_index(Entry("a", f"{number}.jpg", "x") for number in range(1000))

    return len(cached_index(index_path(log, ""), build).index.records)


def test_one_process_builds_and_the_others_wait(tmp_path):
    with ProcessPoolExecutor(3, get_context("fork")) as pool:
        assert list(pool.map(build_slowly, [tmp_path / "log"] * 3)) == [1000] * 3
    assert (tmp_path / "log").read_text() == "built\n"
    assert len(pickle.dumps(cached_index(index_path(tmp_path / "log", ""), None))) < 500


def test_copies_of_the_data_at_one_path_keep_their_own_index(tmp_path, monkeypatch, builds):
    for machine in ("first", "second"):
        write(tmp_path / machine, {"a/1.jpg": "1"})
        time.sleep(0.02)
    for machine in ("first", "second") * 2:
        monkeypatch.setattr("socket.gethostname", machine.lower)
        (tmp_path / "local").unlink(missing_ok=True)
        (tmp_path / "local").symlink_to(machine)
        opened(tmp_path / "local")
    assert builds.call_count == 2


def test_indexes_are_pruned_once_outdated_or_old_unless_they_are_in_use(tmp_path, cache):
    def with_new_class(root, name):
        time.sleep(0.02)
        return with_ids(opened(write(root, {f"{name}/1.jpg": name})), reads=True)

    def indexes():
        return set(cache.glob("index-*[!k]"))

    in_use = with_new_class(tmp_path / "data", "a")
    first = indexes()
    with_new_class(tmp_path / "data", "b")
    assert first < indexes()  # A derived source keeps open the index that it comes from.
    del in_use
    with_new_class(tmp_path / "data", "c")
    current = indexes()
    assert len(current) == len(first) == 2 and current.isdisjoint(first)

    for path in cache.iterdir():
        os.utime(path, (0, 0))
    kept = opened(tmp_path / "data").cache_key  # Opening it counts as a use.
    with_new_class(tmp_path / "other", "a")
    assert [path.name for path in current & indexes()] == [kept.rpartition("-")[0]]


def test_a_new_index_opens_none_of_other_data(tmp_path, monkeypatch):
    opened(write(tmp_path / "first", {"a/1.jpg": "1"}))
    monkeypatch.setattr(index, "IndexFile", files := MagicMock(side_effect=index.IndexFile))
    new = opened(write(tmp_path / "second", {"a/1.jpg": "1"}))
    assert {call.args[0].name for call in files.call_args_list} == {new.cache_key.rpartition("-")[0]}


def test_a_cache_or_folder_that_cannot_be_written_or_locked_says_what_to_do(small_set, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"No space left.*VITKILN_CACHE"):
        patch.setattr(os, "fsync", MagicMock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        datasets(small_set)
    monkeypatch.setattr(fcntl, "lockf", MagicMock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with pytest.raises(DataError, match=r"no working locks.*VITKILN_CACHE"):
        datasets(small_set)
    with pytest.raises(SystemExit, match=r"naflexvit/default/\.lock has no working locks"):
        train(small_set, tmp_path)
