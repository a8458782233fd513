"""`vitkiln` and `python -m vitkiln`."""

import sys

import vitkiln


def run() -> None:
    # The engine imports `config`, `data` and `utils` by those names, as it does in a checkout.
    sys.path.insert(0, vitkiln.__path__[-1])
    from main import main

    main()


if __name__ == "__main__":
    run()
