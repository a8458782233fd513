"""Run as one rank: trains, says when it writes a shard of pixels, and takes long enough for the others to catch up."""

import os
import sys
import time
from pathlib import Path

from vitkiln.main import main


def note_shard(event, arguments):
    if event == "os.rename" and (target := Path(os.fsdecode(arguments[1]))).suffix == ".pixels":
        print(f"Rank {os.environ['RANK']} writes the shard {target.name}", flush=True)
        time.sleep(1)


if __name__ == "__main__":
    sys.addaudithook(note_shard)
    main()
