"""`main.py` with SIGKILL half-way through a write: in its first write, then in its second, and so on.

python tests/helpers/programs/killed_in_writes.py KILLS ARGS...    # Each run is forked, so that torch is imported once.
"""

import itertools
import os
import signal
import sys

import vitkiln.engine.training.trainer  # noqa: F401
from vitkiln.data.store.writer import EpochWriter
from vitkiln.main import main


def die_in_write(fatal):
    writes, append = itertools.count(), EpochWriter.append

    def written(descriptor, size):
        if next(writes) == fatal:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - size // 2 - 1)
            os.kill(os.getpid(), signal.SIGKILL)

    def append_records(writer, records):
        append(writer, records)
        written(writer._files[-1].fileno(), records[-1].nbytes)

    os.fsync = lambda descriptor: written(descriptor, os.fstat(descriptor).st_size)
    EpochWriter.append = append_records


if __name__ == "__main__":
    for fatal in range(int(sys.argv[1])):
        if not (child := os.fork()):
            die_in_write(fatal)
            main(sys.argv[2:])
            os._exit(0)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
