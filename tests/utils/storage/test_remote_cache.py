"""The folder `remote` in the cache, after kills, damage and a full disk."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from helpers.bucket_runs import batches, batches_of, fill, wait_for_copies
from helpers.configs import tiny_config
from helpers.processes import started
from helpers.runs import assert_same
from vitkiln.data import DataError, build_loader
from vitkiln.utils.errors import ModelError
from vitkiln.utils.storage import copies, places

DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: bytes(255 - byte for byte in data),
}


def damage(paths, how):
    for path in filter(os.path.isfile, list(paths)):
        path.write_bytes(DAMAGE[how](path.read_bytes()))


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_cache_is_repaired(mock, packed, tmp_path, how):
    url, expected, remote = fill(mock, packed), batches(packed), tmp_path / "cache/remote"
    loaders = build_loader(tiny_config(url))[2:4]
    wait_for_copies()
    damage(remote.glob("*/copies/*"), how)
    assert_same(batches_of(*loaders), expected)
    for pattern in ("*/files/*/*", "*/*.table", "*/**/*"):
        damage(remote.glob(pattern), how)
        assert_same(batches(url), expected)
        wait_for_copies()
    assert {path.read_bytes() for path in remote.glob("*/copies/*")} == {
        path.read_bytes() for path in packed.glob("*/*.tar")
    }


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_copy_of_a_run_never_replaces_the_buckets(mock, tmp_path, how):
    files = {"run/ckpt_epoch_0.pth": b"weights", "run/metrics.jsonl": b"a line\n"}
    with places.writing("s3://tests/run", ""):
        for key, contents in files.items():
            (places.local_path("s3://tests/run") / key.removeprefix("run/")).write_bytes(contents)
    for pattern in ("files/*.*", "**/*"):
        damage((tmp_path / "cache/remote").glob(f"*-writing/{pattern}"), how)
        with places.writing("s3://tests/run", ""):
            assert Path(places.local_weights("s3://tests/run/ckpt_epoch_0.pth")).read_bytes() == b"weights"
            assert (places.local_path("s3://tests/run") / "metrics.jsonl").read_bytes() == b"a line\n"
        assert mock.objects == files


def test_weights_are_downloaded_again_only_if_they_have_changed_or_are_damaged(mock):
    def weights_and_downloads():
        places.begin_session(None)
        contents = Path(places.local_weights("s3://tests/run")).read_bytes()
        return contents, mock.requests.count(("GET", "run/ckpt_best.pth"))

    mock.objects["run/ckpt_best.pth"] = b"first"
    assert weights_and_downloads() == weights_and_downloads() == (b"first", 1)
    mock.objects["run/ckpt_best.pth"] = b"later"
    assert weights_and_downloads() == (b"later", 2)
    damage([Path(places.local_weights("s3://tests/run"))], "overwritten")
    assert weights_and_downloads() == (b"later", 3)
    with pytest.raises(ModelError, match=r"There are no weights at s3://tests/run/other\.pth"):
        places.local_weights("s3://tests/run/other.pth")


def test_only_a_set_that_no_job_uses_makes_room(mock):
    def fill_and_count(name):
        root = places.local_path(f"s3://tests/{name}")
        places.storage_of(root).keep_copies(map(str, root.iterdir()))
        wait_for_copies()
        return len(list(root.parent.glob("copies/*")))

    mock.objects.update({f"{name}/{number}.tar": bytes(1000) for name in "ab" for number in range(3)})
    with places.session(4000 / 1e9):
        assert (fill_and_count("a"), fill_and_count("b")) == (3, 1)
    with places.session(4000 / 1e9):
        assert fill_and_count("b") == 3
        assert not list(places.local_path("s3://tests/a").parent.glob("copies/*"))


KILLED = """
import os, signal, sys
from vitkiln.utils.storage import places
os.utime = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # The last step before a draft gets its name.
with places.session(None, with_archives=sys.argv[1] == "pack"):
    (places.local_weights if sys.argv[1] == "weights" else places.local_path)(sys.argv[2])
"""


def test_any_later_job_removes_what_killed_ones_left_but_nothing_of_a_live_one(mock, tmp_path):
    remote, script = tmp_path / "cache/remote", tmp_path / "killed.py"
    script.write_text(KILLED)
    mock.objects.update({"zips/train.zip": b"zip", "weights/a.pth": b"weights", "other/a.csv": b"table"})
    for job in (["pack", "s3://tests/zips"], ["weights", "s3://tests/weights/a.pth"], ["read", "s3://tests/other"]):
        with started(*job, script=script) as process:
            assert process.wait(60) == -signal.SIGKILL
        assert len(list(remote.rglob("*draft"))) == 1
    live = copies.Copies(None, remote / "live-writing", 0)
    (draft := remote / "live-writing/files/.ckpt_best.pth.vitkiln-draft").parent.mkdir()
    draft.touch()
    places.local_path("s3://tests/data")
    assert list(remote.rglob("*draft")) == [draft] and not list(remote.glob("*packing*"))
    live._in_use.close()  # As if it were killed.
    places.local_path("s3://tests/more")
    assert not draft.exists()


def test_a_full_disk_is_named_or_costs_only_the_copies(mock, packed, tmp_path, monkeypatch):
    def full_for(suffix):
        def opening(path, mode):
            file = open(path, mode)  # noqa: SIM115
            if str(path).endswith(suffix):
                file.close()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return file

        monkeypatch.setattr(copies, "open", opening, raising=False)

    url, remote = fill(mock, packed), tmp_path / "cache/remote"
    full_for("download.draft")
    assert_same(batches(url), batches(packed))
    wait_for_copies()
    assert not [*remote.rglob("*draft"), *remote.glob("*/copies/*")]
    shutil.rmtree(next(remote.glob("*/files")))
    full_for("draft")
    with pytest.raises(DataError, match=r"Cannot keep .* No space left on device. Make room, or point VITKILN_CACHE"):
        batches(url)
    assert not list(remote.rglob("*draft"))
