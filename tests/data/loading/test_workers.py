"""Worker processes."""

import multiprocessing
import os
import socket
import sys
from multiprocessing.resource_sharer import DupFd

from vitkiln.data.loading.workers import start_worker


def hand_over_after_a_caller_hangs_up():
    sys.excepthook = sys.__excepthook__
    start_worker(0)
    handle = DupFd(2)
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(handle._id[0])
    os.close(handle.detach())  # Callers are served in turn, so the first has been dealt with by now.


def test_a_worker_prints_nothing_if_ctrl_c_cuts_the_handing_over_of_a_batch_short(capfd):
    worker = multiprocessing.get_context("fork").Process(target=hand_over_after_a_caller_hangs_up)
    worker.start()
    worker.join(60)
    assert (worker.exitcode, capfd.readouterr().err) == (0, "")
