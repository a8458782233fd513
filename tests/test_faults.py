"""What a cluster does to a run, done to real processes."""

import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch
from soak import last_step, soak
from support import NAFLEX, ROOT, checkpoint, descendants, environment, metrics, run_args, started, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_training import RESNET, SGD, assert_same, train

from engine.tasks import Classification
from main import main

LONG = {"TRAIN.EPOCHS": 10_000, "SAVE_FREQ": 10_000, "DATA.NUM_WORKERS": 1, "DATA.BATCH_SIZE": 4}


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
    with started(*args, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)) as process:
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


def test_a_dead_worker_and_a_dead_rank_end_the_job_and_torchrun_goes_on(small_set, tmp_path):
    args = run_args(small_set, tmp_path, LONG, {"TRAIN.SAVE_STEPS": 1})
    with started(*args, ranks=2, launcher=["--max-restarts=2"]) as process:
        for restarts, victim in enumerate((-1, 1), 1):
            step = last_step(tmp_path)
            wait_until(lambda step=step: last_step(tmp_path) >= step + 4, process)
            os.kill(descendants(process.pid)[victim], signal.SIGKILL)
            wait_until(lambda restarts=restarts: process.output().count("Resuming from") == restarts, process)
        assert "A loader process died" in process.output()


def test_too_little_shared_memory(small_set, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    with started(*run_args(small_set, tmp_path, LONG, {"DATA.IMG_SIZE": 512}), preexec_fn=limit) as process:
        assert process.wait(90) == 1
        assert "Error: Too little shared memory" in process.output()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_keeps_the_checkpoint_before(small_set, tmp_path):
    folder = tmp_path / "naflexvit/default"
    folder.mkdir(parents=True)
    (folder / ".ckpt_epoch_1.pth.draft").symlink_to("/dev/full")
    with pytest.raises(SystemExit, match=r"ckpt_epoch_1\.pth: .*No space left"):
        train(small_set, tmp_path)
    train(small_set, tmp_path)
    assert [line["step"] for line in metrics(tmp_path, "train")] == list(range(1, 13))
    events = EventAccumulator(str(folder)).Reload()
    assert [[event.step for event in events.Scalars(tag)] for tag in ("train/loss", "val/loss")] == [
        list(range(1, 13)),
        [6, 12],
    ]


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: data[:9000] + bytes(3000) + data[12000:]])
def test_a_damaged_newest_checkpoint_falls_back(small_set, tmp_path, capsys, damage):
    train(small_set, tmp_path)
    whole, folder = checkpoint(tmp_path, "ckpt_epoch_1.pth"), tmp_path / "naflexvit/default"
    for name in ("ckpt_epoch_1.pth", "ckpt_best.pth"):
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    train(small_set, tmp_path)
    assert "ckpt_epoch_1.pth is damaged" in capsys.readouterr().out
    assert_same(checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"], whole["model"])


# Forks a run for each of the first four writes, which dies half-way through that write.
KILLED_IN_A_WRITE = """
import itertools, os, signal, sys
import scripts.pack
from main import main
for fatal in range(4):
    if not (child := os.fork()):
        writes = itertools.count()
        def fsync(descriptor):
            if next(writes) == fatal:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
        os.fsync = fsync
        main(sys.argv[1:])
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
main(sys.argv[1:])
"""


def test_kills_inside_index_and_pack_writes(small_set, tmp_path):
    args = ["pack", "--data-path", small_set, "--to", tmp_path / "packed", "--opts", "DATA.NUM_WORKERS", "0"]
    own = environment() | {"VITKILN_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, *args], env=own, check=True)
    for root, name in ((small_set, "loose"), (tmp_path / "packed", "packed")):
        train(root, tmp_path / name / "out", {"TRAIN.EPOCHS": 1})
    assert metrics(tmp_path / "packed/out", "val") == metrics(tmp_path / "loose/out", "val")


def test_a_changed_config_is_refused_unless_harmless_or_allowed(small_set, tmp_path):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 4})  # Finished, so nothing could change.
    with pytest.raises(
        SystemExit, match=r"(?s)AUG.MIXUP: 0.8 there, 0.2 here.*BASE_LR: 0.1 there, 1.0 here.*global batch"
    ):
        train(small_set, tmp_path, {"AUG.MIXUP": 0.2, "TRAIN.BASE_LR": 1, "DATA.BATCH_SIZE": 4})
    train(small_set, tmp_path, {"DATA.BATCH_SIZE": 4, "TRAIN.ACCUMULATION_STEPS": 2, "PRINT_FREQ": 5})
    train(small_set, tmp_path, {"AUG.MIXUP": 0.2, "TRAIN.EPOCHS": 3}, flags=["--allow-changes"])
    assert [line["step"] for line in metrics(tmp_path, "val")] == [6, 12, 18]


@pytest.mark.parametrize(
    "settings", [{}, SGD, {"AMP_DTYPE": "float16", "DATA.IMG_SIZE": 16}], ids=["fused", "sgd", "scaler"]
)
def test_a_non_finite_step_changes_nothing_and_repeated_ones_stop_the_run(small_set, tmp_path, monkeypatch, settings):
    call, seen = Classification.__call__, []

    def poisoned(self, model, batch):
        seen.append(
            (
                batch.ids,
                {name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()},
            )
        )
        if len(seen) in (2, 5, 6):
            batch.samples[0, 0, 0, 0] = torch.nan
        return call(self, model, batch)

    monkeypatch.setattr(Classification, "__call__", poisoned)
    with pytest.raises(SystemExit, match="2 steps in a row, up to step 6") as caught:
        train(
            small_set,
            tmp_path,
            RESNET,
            settings,
            {"TRAIN.MAX_SKIPPED_STEPS": 2, "TRAIN.SAVE_STEPS": 1, "PRINT_FREQ": 4},
        )
    assert_same(seen[1][1], seen[2][1])
    assert not torch.equal(seen[2][1]["bn1.running_mean"], seen[3][1]["bn1.running_mean"])
    files = sorted(small_set.glob("train/*/*"))
    assert all(str(files[index]) in str(caught.value) for index in seen[-1][0])
    assert metrics(tmp_path, "train")[0]["loss"] < 5
    assert sorted(path.name for path in tmp_path.glob("*/*/ckpt*")) == [
        f"ckpt_step_{step}_epoch_0.pth" for step in (3, 4)
    ]


def test_two_machines_with_their_own_caches_train_and_save_logits(small_set, tmp_path):
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits", "TRAIN.EPOCHS": 1}
    for args in (run_args(small_set, tmp_path / "out"), ["save-logits", *run_args(small_set, tmp_path / "out", store)]):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        with ExitStack() as stack:
            agents = []
            for node in (0, 1):
                launcher = ["--nnodes=2", f"--node_rank={node}", "--master_addr=127.0.0.1", f"--master_port={port}"]
                line = [sys.executable, "-m", "torch.distributed.run", *launcher, ROOT / "main.py", *args]
                agents.append(
                    stack.enter_context(
                        subprocess.Popen(line, env=environment() | {"VITKILN_CACHE": str(tmp_path / f"cache{node}")})
                    )
                )
                stack.callback(agents[-1].terminate)
            assert [agent.wait(180) for agent in agents] == [0, 0]
    assert [line["step"] for line in metrics(tmp_path / "out", "val")] == [3, 6]
    assert all(list(tmp_path.glob(f"cache{node}/index-*")) for node in (0, 1))
    main(["check-logits", *run_args(small_set, tmp_path / "out", store)])


def test_the_slurm_template_stops_the_step_and_requeues(tmp_path):
    mocks = {
        "srun": f"cd {tmp_path}; trap 'echo saved >> calls; exit 1' TERM; echo $$ > pid; while :; do sleep 0.05; done",
        "scancel": f"kill $(cat {tmp_path}/pid)",
        "scontrol": f'echo node; echo "$1" >> {tmp_path}/calls',
    }
    for name, body in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "n",
        "SLURM_NNODES": "1",
        "SLURM_JOB_ID": "7",
    }
    with subprocess.Popen(["bash", ROOT / "scripts/slurm.sh"], env=slurm) as job:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(20) == 0
    assert (tmp_path / "calls").read_text().split()[-2:] == ["saved", "requeue"]


def test_a_short_soak(tmp_path):
    soak(tmp_path, kills=2)
