from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from helpers.processes import started, wait_until
from helpers.runs import run_args
from vitkiln.utils.distributed import fresh_store
from vitkiln.utils.failures import describe_failure


def test_a_new_attempt_does_not_see_an_earlier_nccl_timeout():
    store = dist.HashStore()
    store.set("exception_dump", "0")
    with ThreadPoolExecutor(2) as pool:
        stores = list(pool.map(lambda rank: fresh_store(dist.PrefixStore("agent", store), rank, 2), (0, 1)))
    stores[0].set("shared", "yes")
    assert (stores[1].get("shared"), store.check(["exception_dump"])) == (b"yes", False)


def test_an_nccl_error_keeps_its_cause():
    text = "NCCL error in: NCCLUtils.cpp:77, invalid usage\nncclInvalidUsage\nLast error:\nDuplicate GPU detected"
    message = describe_failure(dist.DistBackendError(text))
    assert message.endswith("Duplicate GPU detected")
    assert "network" not in message


def test_a_slow_start_is_waited_for_and_a_stuck_rank_is_not(tmp_path):
    settings = {
        "DATA.FACTORY": "helpers.programs.own_code:slow_on_rank_1",
        "DIST_TIMEOUT_MINUTES": 0.05,
        "MODEL.NUM_CLASSES": 2,
    }
    with started(*run_args("", tmp_path, settings), ranks=2) as process:
        wait_until(lambda: "Error: Another rank did not answer within DIST_TIMEOUT" in process.output(), process)
        assert "step 1 " in process.output()
