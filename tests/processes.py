"""Real processes for the tests. Each is forked from a server that has imported torch, which saves ten seconds."""

import gc
import multiprocessing
import os
import runpy
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["timm", "cv2", "torch.distributed.run", "tensorboard.compat.proto.event_pb2"])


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
