"""`vitkiln` and `python -m vitkiln`."""

import sys
from pathlib import Path


def run() -> None:
    # The engine imports `config`, `data` and `utils` by those names, as it does in a checkout.
    here = Path(__file__).resolve().parent
    sys.path.insert(0, str(here if (here / "main.py").exists() else here.parent))
    from main import main

    main()


if __name__ == "__main__":
    run()
