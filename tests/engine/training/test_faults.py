"""What a cluster does to a run, done to real processes."""

import functools
import os
import random
import re
import resource
import signal
import time

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers.configs import NAFLEX, SGD
from helpers.processes import descendants, launch, started, two_machines, wait_until
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from helpers.soak import last_step, soak
from vitkiln.engine.checkpoint.files import read_if_usable
from vitkiln.engine.tasks.base import top_k_hits
from vitkiln.main import main
from vitkiln.models import ModelError
from vitkiln.models.weights.read import WeightsReader, read_weights

LONG = {"TRAIN.EPOCHS": 10_000, "SAVE_FREQ": 10_000, "DATA.NUM_WORKERS": 1, "DATA.BATCH_SIZE": 4}


# A shell starts background jobs with SIGINT ignored.
hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT.value, signal.default_int_handler)


def survivors(pids, seconds):
    """Those that do not end in time, which are then killed."""
    deadline = time.monotonic() + seconds
    while alive(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in (left := alive(pids)):
        os.kill(pid, signal.SIGKILL)
    return left


def alive(pids):
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_a_signal_to_one_rank_checkpoints_all_and_one_rank_goes_on_with_the_same_data(small_set, tmp_path):
    settings = SGD, NAFLEX, LONG, {"TRAIN.LR_SCHEDULER.NAME": "step"}
    with started(*run_args(small_set, tmp_path / "out", *settings), ranks=2) as process:
        wait_until(lambda: last_step(tmp_path / "out") >= 2, process)
        os.kill(descendants(process.pid)[1], signal.SIGUSR1)
        assert process.wait(60) != 0
        assert "Stopped by SIGUSR1" in process.output()
    saved = checkpoint(tmp_path / "out", "ckpt_step_*.pth")
    assert saved["step"] == last_step(tmp_path / "out")
    rest = {"TRAIN.EPOCHS": saved["epoch"] + 2, "DATA.BATCH_SIZE": 8, "DATA.NUM_WORKERS": 0}
    for name in ("out", "whole"):
        train(small_set, tmp_path / name, *settings, rest)
    assert_same(
        *(checkpoint(tmp_path / name, "ckpt_epoch_*.pth")["model"] for name in ("out", "whole")), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGTERM, "Stopped by SIGTERM"), (signal.SIGINT, "Interrupted")]
)
def test_a_signal_to_all_processes_leaves_none_behind(small_set, tmp_path, number, message):
    args = run_args(small_set, tmp_path, LONG)
    with started(*args, preexec_fn=hear_ctrl_c) as process:
        wait_until(lambda: last_step(tmp_path) >= 14, process)
        with pytest.raises(SystemExit, match="Another job is writing"):
            main(args)
        workers = descendants(process.pid)
        os.killpg(process.pid, number)
        assert process.wait(60) == 128 + number
        assert message in process.output()
        assert "Traceback" not in process.output()
    assert (len(workers), alive(workers)) == (2, [])
    assert len(list(tmp_path.glob("*/*/ckpt_step_*"))) == (number == signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_torchrun_leaves_no_rank_behind(small_set, tmp_path, number):
    with started(*run_args(small_set, tmp_path, LONG), ranks=2, preexec_fn=hear_ctrl_c, forks_ranks=False) as process:
        wait_until(lambda: last_step(tmp_path) >= 2, process)
        others = descendants(process.pid)
        process.send_signal(number)
        assert len(others) >= 4 and not survivors(others, 60)
    if number == signal.SIGUSR1:
        assert checkpoint(tmp_path, "ckpt_step_*.pth")["step"] == last_step(tmp_path)


def test_a_signal_cuts_an_evaluation_short_and_loses_no_step(small_set, tmp_path, monkeypatch):
    settings, scored = {"SAVE_FREQ": 5, "DATA.BATCH_SIZE": 4}, []

    def signalling(*args):
        scored.append(signal.raise_signal(signal.SIGTERM))
        return top_k_hits(*args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("vitkiln.engine.tasks.base.top_k_hits", signalling)
        train(small_set, tmp_path / "stopped", settings)
    assert len(scored) == 2  # Top-1 and top-5 of the first batch of three.
    assert metrics(tmp_path / "stopped", "val") == []
    assert checkpoint(tmp_path / "stopped", "ckpt_step_*.pth")["step"] == 13
    for name in ("stopped", "whole"):
        train(small_set, tmp_path / name, settings)
    assert metrics(tmp_path / "stopped", "val") == metrics(tmp_path / "whole", "val")


def test_a_dead_worker_and_a_dead_rank_end_the_job_and_torchrun_goes_on(small_set, tmp_path):
    """The machine without the fault restarts too, but does not count that as an attempt."""
    args = run_args(small_set, tmp_path, LONG, {"TRAIN.SAVE_STEPS": 1})
    with two_machines(tmp_path, args, args, restarts=3) as agents:

        def output():
            return "".join(agent.output() for agent in agents)

        for restarts, victim in enumerate((-1, 0), 1):
            step = last_step(tmp_path)
            wait_until(lambda step=step: last_step(tmp_path) >= step + 4, agents[0])
            os.kill(descendants(agents[0].pid)[victim], signal.SIGKILL)
            wait_until(lambda restarts=restarts: output().count("Resuming from") == restarts, agents[0])
        assert "A loader process died" in output()


def test_a_killed_rank_takes_its_workers_along(small_set, tmp_path):
    """Batches large enough to fill the pipe, where torch's own watch on the parent does not get to act."""
    large = {"DATA.IMG_SIZE": 224, "DATA.BATCH_SIZE": 16, "AUG.REPROB": 1}
    with started(*run_args(small_set, tmp_path, LONG, large)) as process:
        wait_until(lambda: last_step(tmp_path) >= 1, process)
        workers = descendants(process.pid)
        process.kill()
        assert workers and not survivors(workers, 15)


def test_too_little_shared_memory(small_set, tmp_path):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    with started(*run_args(small_set, tmp_path, LONG, {"DATA.IMG_SIZE": 512}), preexec_fn=limit) as process:
        assert process.wait(90) == 1
        assert "Error: Too little shared memory" in process.output()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_ends_all_ranks_and_keeps_the_checkpoint_before(small_set, tmp_path):
    folder = tmp_path / "naflexvit/default"
    with started(*run_args(small_set, tmp_path, LONG, {"SAVE_FREQ": 1}), ranks=2) as process:
        wait_until((folder / "config.yaml").exists, process)
        (folder / ".ckpt_epoch_3.pth.vitkiln-draft").symlink_to("/dev/full")
        assert process.wait(60) != 0
        assert re.search(r"Error: Cannot write .*ckpt_epoch_3\.pth: .*No space left", process.output())
    assert "No space left" in (folder / "log_rank0.txt").read_text()
    with open(folder / "metrics.jsonl", "ab") as file:
        file.write(b'{"split": "tra\0\0\0\n')
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 4})
    assert [line["step"] for line in metrics(tmp_path, "train")] == list(range(1, 25))
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 25))
    assert [event.step for event in events.Scalars("val/loss")] == [6, 12, 18, 24]


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: data[:9000] + bytes(3000) + data[12000:]])
def test_a_damaged_newest_checkpoint_falls_back(small_set, tmp_path, capsys, damage):
    train(small_set, tmp_path)
    whole, folder = checkpoint(tmp_path, "ckpt_epoch_1.pth"), tmp_path / "naflexvit/default"
    for name in ("ckpt_epoch_1.pth", "ckpt_best.pth"):
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    train(small_set, tmp_path)
    assert "ckpt_epoch_1.pth is damaged" in capsys.readouterr().out
    assert_same(checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"], whole["model"])


def test_a_damaged_checkpoint_is_never_loaded(small_set, tmp_path):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    path, rng = tmp_path / "naflexvit/default/ckpt_epoch_0.pth", random.Random(0)
    original, tensors, refused = path.read_bytes(), read_weights(str(path)).tensors, 0
    for _ in range(30):
        at = rng.randrange(len(original))
        path.write_bytes(original[:at] + rng.randbytes(2) + original[at + 2 :])
        try:
            assert_same(read_weights(str(path)).tensors, tensors)  # Padding may change.
        except ModelError:
            refused += 1
            assert not read_if_usable(path, WeightsReader())
    assert refused > 20


def test_kills_inside_index_and_pack_writes(small_set, tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    args = ["pack", "--data-path", str(small_set), "--to", str(tmp_path / "packed"), "--opts", "DATA.NUM_WORKERS", "0"]
    launch(4, *args, script="tests/helpers/programs/killed_in_writes.py")
    main(args)
    for root, name in ((small_set, "loose"), (tmp_path / "packed", "packed")):
        train(root, tmp_path / name / "out", {"TRAIN.EPOCHS": 1})
    assert metrics(tmp_path / "packed/out", "val") == metrics(tmp_path / "loose/out", "val")


def test_kills_inside_checkpoint_writes(small_set, tmp_path):
    settings = {"TRAIN.SAVE_STEPS": 2}
    train(small_set, tmp_path / "whole", settings)
    log = launch(
        8, *run_args(small_set, tmp_path / "killed", settings), script="tests/helpers/programs/killed_in_writes.py"
    )
    assert "Resuming from" in log
    assert list(tmp_path.glob("killed/*/*/.ckpt*"))
    train(small_set, tmp_path / "killed", settings)
    assert_same(*(checkpoint(tmp_path / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "killed")))
    assert {path.name for path in tmp_path.glob("killed/*/*/.*")} == {".lock", ".written.json"}


def test_a_short_soak(tmp_path):
    soak(tmp_path, kills=1)
