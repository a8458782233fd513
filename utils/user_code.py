"""Importing a user's own code, and marking the exceptions that it raises."""

import importlib
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vitkiln.utils.errors import VitkilnError

_NOTE = "vitkiln: "


def load_function(key: str, reference: str, error_type: type[VitkilnError]) -> Callable[..., Any]:
    """Import the `module:function` that the config key `key` holds."""
    # The installed command, unlike `python script.py`, does not search the working folder by itself.
    if sys.path[0] not in ("", os.getcwd()):
        sys.path.insert(0, os.getcwd())
    module = reference.partition(":" if ":" in reference else ".")[0]
    try:
        with user_code(f"the module {module}, while importing it for {key}"):
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        package = module.partition(".")[0]
        found = getattr(sys.modules.get(package), "__file__", None)
        if found and Path(package).is_dir() and not Path(package, "__init__.py").exists():
            raise error_type(
                f"{key}: {found} hides your folder {package}. Put an empty __init__.py in yours."
            ) from None
        raise error_type(f"{key}: there is no module {error.name} in {os.getcwd()} or on Python's path.") from None
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(reference)
    except (AttributeError, ValueError) as error:
        raise error_type(f"{key}: cannot find {reference}: {error}.") from None
    if not callable(function):
        raise error_type(f"{key}: {reference} is not a function. Write it as module:function.")
    return function


@contextmanager
def user_code(where: str | Callable[[], str]) -> Iterator[None]:
    """Add a note that says where an exception came from. It keeps its type, so callers can still catch it.

    `where` completes "was raised in ...". Pass a function if the text is costly to make.
    """
    try:
        yield
    except VitkilnError:
        raise
    except Exception as error:
        error.add_note(f"{_NOTE}{type(error).__name__} was raised in {where if isinstance(where, str) else where()}")
        if isinstance(error, StopIteration):
            # The loop around us would take it for the end of the epoch. With `from`, contextlib would unwrap it again.
            raise RuntimeError("StopIteration escaped from user code")  # noqa: B904
        raise


def user_code_report(error: Exception) -> str | None:
    """Return a summary line and the traceback if `user_code` has marked the exception, and otherwise None.

    The note is looked up in the text, because text is all that survives the way back from a loader worker.
    """
    text = "".join(traceback.format_exception(error)).rstrip()
    note = re.search(rf"^{_NOTE}(\w+ was raised in .*)$", text, re.MULTILINE)
    return f"{note[1]}.\n{text}" if note else None
