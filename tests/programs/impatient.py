"""`main.py` with few retries and a short lease, so that a test of a fault does not take a minute."""

import sys

from vitkiln.main import main
from vitkiln.utils.storage import client, uploads

if __name__ == "__main__":
    client.RETRIES, uploads.SECONDS_BETWEEN_RENEWALS, uploads.SECONDS_UNTIL_STALE = 2, 0.2, 1
    main(sys.argv[1:])
