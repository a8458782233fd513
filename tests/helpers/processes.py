"""Real processes for the tests. Each is forked from a server that has imported torch, which saves ten seconds."""

import gc
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from helpers.configs import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "vitkiln.scripts.train",
        "vitkiln.scripts.evaluate",
        "matplotlib.figure",
        "torch.distributed.run",
        "tensorboard.compat.proto.event_pb2",
    ]
)


class Process:
    """Runs `python ARGUMENTS` in a new session, with its output in the file `log`. The methods are Popen's."""

    def __init__(self, arguments, env, log, preexec_fn=None):
        self._log = log
        self._process = _CONTEXT.Process(target=_become_python, args=(arguments, env, log, preexec_fn))
        self._process.start()
        self.pid = self._process.pid

    def output(self):
        with open(self._log) as file:
            return file.read()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"Still running after {timeout} seconds:\n{self.output()}"
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _become_python(arguments, env, log, preexec_fn):
    import torch

    gc.freeze()  # A collection would touch, and so copy, every page of the server's.
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # As in a fresh interpreter.
    if preexec_fn:
        preexec_fn()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.modules[arguments[1]].main()
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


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
