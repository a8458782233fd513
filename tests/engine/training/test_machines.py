"""Several machines on loopback, and the Slurm template."""

import os
import shutil
import signal
import subprocess

import pytest

from helpers.configs import ROOT
from helpers.processes import environment, free_port, started, two_machines, wait_until
from helpers.runs import metrics, run_args
from vitkiln.main import main


def test_two_machines_with_their_own_caches_train_and_save_logits(small_set, tmp_path):
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits", "TRAIN.EPOCHS": 1}
    for args in (run_args(small_set, tmp_path / "out"), ["save-logits", *run_args(small_set, tmp_path / "out", store)]):
        with two_machines(tmp_path, args, args) as agents:
            assert [agent.wait(180) for agent in agents] == [0, 0], [agent.output() for agent in agents]
    assert [line["step"] for line in metrics(tmp_path / "out", "val")] == [3, 6]
    assert all(list(tmp_path.glob(f"cache{node}/index-*")) for node in (0, 1))
    main(["check-logits", *run_args(small_set, tmp_path / "out", store)])


@pytest.mark.parametrize(
    ("other", "message"), [({"PRINT_FREQ": 7}, "PRINT_FREQ: 1 on rank 0, 7 on rank 1"), ({}, "validation images")]
)
def test_machines_that_disagree_are_refused(small_set, tmp_path, other, message):
    copy = shutil.copytree(small_set, tmp_path / "copy")
    next(copy.glob("val/ant/*")).unlink()
    group = environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with (
        started(*run_args(small_set, tmp_path / "out"), env=group | {"RANK": "0"}) as first,
        started(*run_args(copy, tmp_path / "out", other), env=group | {"RANK": "1"}) as second,
    ):
        for process in (first, second):
            assert process.wait(90) == 1
            assert f"Error: The machines disagree:\n  {message}" in process.output()


@pytest.mark.parametrize("whom", ["", "-"], ids=["the task", "each process"])
def test_the_slurm_template_lets_the_ranks_save_before_it_stops_torchrun_and_requeues(tmp_path, whom):
    mocks = {
        "srun": f'cd {tmp_path}; echo $$ > task; shift 2; exec setsid "$@"',
        "torchrun": "trap 'echo stopped >> calls; exit 1' TERM; rank & rank & wait; "
        "for _ in {1..200}; do sleep .1; done",
        "rank": "trap 'sleep .5; echo saved >> calls; exit' TERM; echo $$ >> pid; for _ in {1..400}; do sleep .1; done",
        "scancel": f'kill -s "${{1#--signal=}}" -- {whom}$(cat {tmp_path}/task)',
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
        "SLURM_CPUS_PER_TASK": "2",
    }
    with subprocess.Popen(["bash", ROOT / "scripts/slurm.sh"], env=slurm) as job:
        wait_until(lambda: (tmp_path / "pid").exists() and len((tmp_path / "pid").read_text().split()) == 2, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(20) == 0
    assert (tmp_path / "calls").read_text().split()[-4:] == ["saved", "saved", "stopped", "requeue"]
