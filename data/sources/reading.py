"""Reads that fail: retrying those that may succeed a moment later, and telling the rest apart from damaged images."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.files import ArchiveChanged

T = TypeVar("T")

RETRY_SECONDS = (0.1, 0.5, 2.0)
# These say something about the path. Any other error may be a passing fault of a disk or a network.
_PERMANENT = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def is_transient(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno not in _PERMANENT


def with_retries(read: Callable[[], T]) -> T:
    """Call `read`, and again after a pause if it fails in a way that may pass."""
    for seconds in RETRY_SECONDS:
        try:
            return read()
        except OSError as error:
            if not is_transient(error):
                raise
            time.sleep(seconds)
    return read()


def is_images_fault(error: DataError) -> bool:
    """Return whether the image is damaged or missing, as opposed to the storage failing or changing under us."""
    return not isinstance(error, ArchiveChanged) and not is_transient(error.__cause__)
