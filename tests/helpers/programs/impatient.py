"""`main.py` with short retrying and a short lease, so that a test of a fault does not take a minute."""

import sys

from vitkiln.main import main
from vitkiln.utils.storage import client, uploads

if __name__ == "__main__":
    client.SECONDS_OF_RETRYING, uploads.SECONDS_BETWEEN_RENEWALS, uploads.SECONDS_UNTIL_STALE = 0.5, 0.2, 1
    main(sys.argv[1:])
