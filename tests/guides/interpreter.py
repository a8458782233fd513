"""Does what `python ARGUMENTS` does, in a process that was forked with torch already imported."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # As on a terminal, so that it keeps its order with stderr.
    # Only the package is importable, as after `pip install -e`. The root would hide a user's `data` and `models`.
    of_the_tests = (ROOT, ROOT / "tests", ROOT / "tests/guides")
    libraries = [folder for folder in sys.path if Path(folder).resolve() not in of_the_tests]
    first, *others = sys.argv[1:]
    home = Path.cwd() if first in ("-m", "-c") else Path(first).resolve().parent
    sys.path[:] = [str(home), str(ROOT / ".editable"), *libraries]
    if first == "-m":
        sys.argv = others
        runpy.run_module(others[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(others[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *others]
        runpy.run_path(first, run_name="__main__")
