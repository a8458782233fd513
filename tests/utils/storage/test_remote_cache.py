"""The folder `remote` in the cache, after kills, damage and a full disk."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest

from helpers.bucket_runs import batches, batches_of, fill, wait_for_copies
from helpers.configs import tiny_config
from helpers.processes import environment
from helpers.runs import assert_same, train
from vitkiln.data import DataError, build_loader
from vitkiln.utils.storage import copies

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


@pytest.mark.parametrize("pattern", ["files/*.*", "**/*"])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_copy_of_a_run_never_replaces_the_buckets(mock, packed, tmp_path, how, pattern, capsys):
    train(packed, "s3://tests/runs", {"TRAIN.EPOCHS": 1})
    before = {key: data for key, data in mock.objects.items() if key.endswith(("ckpt_epoch_0.pth", "metrics.jsonl"))}
    damage((tmp_path / "cache/remote").glob(f"*-writing/{pattern}"), how)
    train(packed, "s3://tests/runs", flags=["--allow-changes"])
    assert "Resuming from s3://tests/runs/naflexvit/default/ckpt_epoch_0.pth" in capsys.readouterr().out
    assert len(before) == 2 and all(mock.objects[key].startswith(data) for key, data in before.items())


KILLED = """
import os, signal, sys
from vitkiln.utils.storage import places
os.utime = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # The last step before a draft gets its name.
with places.session(None, with_archives=sys.argv[1] == "pack"):
    (places.local_weights if sys.argv[1] == "weights" else places.local_path)(sys.argv[2])
"""


def test_any_later_job_removes_what_killed_ones_left_but_nothing_of_a_live_one(mock, packed, tmp_path):
    url, remote = fill(mock, packed), tmp_path / "cache/remote"
    mock.objects.update({"zips/train.zip": b"zip", "weights/a.pth": b"weights", "other/a.csv": b"table"})
    for job in (["pack", "s3://tests/zips"], ["weights", "s3://tests/weights/a.pth"], ["read", "s3://tests/other"]):
        assert subprocess.run([sys.executable, "-c", KILLED, *job], env=environment()).returncode == -signal.SIGKILL
        assert len(list(remote.rglob("*draft"))) == 1
    live = copies.Copies(remote / "live-writing", 0)
    (draft := remote / "live-writing/files/.ckpt_best.pth.vitkiln-draft").parent.mkdir()
    draft.touch()
    batches(url)
    wait_for_copies()
    assert list(remote.rglob("*draft")) == [draft] and not list(remote.glob("*packing*"))
    live.close()
    train(packed, "s3://tests/runs", {"TRAIN.EPOCHS": 1})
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
    full_for("filling.draft")
    assert_same(batches(url), batches(packed))
    wait_for_copies()
    assert not [*remote.rglob("*draft"), *remote.glob("*/copies/*")]
    shutil.rmtree(next(remote.glob("*/files")))
    full_for("draft")
    with pytest.raises(DataError, match=r"Cannot keep .* No space left on device. Make room, or point VITKILN_CACHE"):
        batches(url)
    assert not list(remote.rglob("*draft"))
