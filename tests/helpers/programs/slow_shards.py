"""Runs main.py with slow shards of the decoded cache, so that a second rank arrives while the first is writing."""

import time

from vitkiln.data.pack import cache
from vitkiln.main import main

write_shard = cache.write_shard


def slowly(folder, decode, job):
    print(f"writes the shard of {len(job[0])}", flush=True)
    time.sleep(0.3)
    write_shard(folder, decode, job)


if __name__ == "__main__":
    cache.write_shard = slowly
    main()
