"""The errors that vitkiln raises when the input, and not the code, is at fault, and wording that they share."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_INDENTED_LINES = re.compile(r"((?:\n  .*)+\n?)")


class VitkilnError(Exception):
    """The message names the cause and what to do about it, so the command line shows it without a traceback."""


class ConfigError(VitkilnError, ValueError):
    """A mistake in a config file or on the command line."""


class DataError(VitkilnError, ValueError):
    """The data, or a request for it, is wrong."""


class ModelError(VitkilnError, ValueError):
    """A model cannot be built or loaded as asked."""


class RunError(VitkilnError, RuntimeError):
    """A run cannot start or continue."""


class StorageError(VitkilnError, RuntimeError):
    """A bucket or server has failed, or an object in it has changed. It is never an image's fault."""


class AccessRefused(StorageError):
    """Without the right to list, a bucket gives this answer for an object that is not there, too."""


def escaped(text: str, keeps: str = "\t") -> str:
    """Spell out control characters, so that a name neither starts a line nor commands a terminal."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keeps else ascii(found[0])[1:-1], text)


def escaped_message(message: str) -> str:
    """Escape a message, but keep the line breaks that we write, before and after indented lines."""
    return "".join(
        escaped(part, "\t\n" if number % 2 else "\t") for number, part in enumerate(_INDENTED_LINES.split(message))
    )


def indented(lines: Iterable[str]) -> str:
    """Put each on a line of its own, to follow a colon."""
    return "".join(f"\n  {escaped(line)}" for line in lines)


def differences(
    stored: Mapping[str, Any], current: Mapping[str, Any], where_stored: str, where_current: str = "in this config"
) -> dict[str, str]:
    """Return a line for each name whose values differ, such as "SEED: 8 in the checkpoint, 4 in this config".

    A name that only one side has is skipped: it was added or dropped by another release.
    """
    return {
        name: f"{name}: {value!s:.200} {where_stored}, {current[name]!s:.200} {where_current}"
        for name, value in stored.items()
        if name in current and current[name] != value
    }


def class_difference(stored: list[str], current: list[str], where_stored: str) -> str:
    unshared = ", ".join(sorted(set(stored) ^ set(current))[:5])
    detail = f"only one side has {unshared}" if unshared else "their order differs"
    return f"{len(stored)} {where_stored}, {len(current)} in this data; {detail}"


def format_too_new(origin: str | Path, version: int, known: int) -> DataError:
    return DataError(f"{origin} has format {version}, and this vitkiln reads up to format {known}. Upgrade vitkiln.")


def too_many_bad_images(messages: list[str], budget: int) -> DataError:
    return DataError(
        f"More unreadable images than DATA.MAX_BAD_IMAGES ({budget}):{indented(messages[-20:])}\n"
        "check-data lists them all."
    )


def unreadable_images(messages: Mapping[int, str], total: int) -> DataError:
    """Return the error that lists them. `messages` are by the images' indices."""
    listed = indented(messages[index] for index in sorted(messages))
    return DataError(f"Cannot read {len(messages)} of the {total} images:{listed}")


def code_not_given(origin: str, keys: Mapping[str, str]) -> ConfigError:
    """Return the error for code that only a checkpoint names. Its values go into a command, so they are quoted."""
    opts = shlex.join(word for key, value in keys.items() for word in (key, str(value)))
    in_script = any(str(value).startswith("__main__") for value in keys.values())
    advice = " `__main__` was a script or notebook: put its functions in a module, and name that." if in_script else ""
    return ConfigError(
        f"{origin} was trained with code that is not vitkiln's, and a checkpoint never chooses code to import.{advice} "
        f"If you trust that code, run the command from the folder that holds it, and add: --opts {opts}"
    )


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 2 * 86400 else f"{seconds / 86400:.1f} days"


def disk_size(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size < 1e9 else f"{size / 1e9:,.1f} GB"
