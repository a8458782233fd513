"""Runs main.py with slow shards of the decoded cache, so that a second rank arrives while the first is writing."""

import time

from vitkiln.data.pack.cache import ShardMaker
from vitkiln.main import main

make = ShardMaker.__getitem__


def slowly(self, job):
    print(f"writes the shard of {len(job[0])}", flush=True)
    time.sleep(1)
    return make(self, job)


if __name__ == "__main__":
    ShardMaker.__getitem__ = slowly
    main()
