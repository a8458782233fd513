"""Image files without labels, to predict on."""

import os
from collections.abc import Sequence
from pathlib import Path

from vitkiln.utils.errors import DataError

from ..shapes import Wanted
from ..sources.decode import Decoding
from ..sources.entries import Scan, report_skipped
from ..sources.walking import walk
from ..targets.base import UNLABELLED
from ..targets.no_labels import Unlabelled
from .images import Images, Sample


class ImageFiles(Images):
    """The files given, and the images under the folders given, in that order."""

    def __init__(self, paths: Sequence[str], decoding: Decoding) -> None:
        self.classes, self.decoding, self.target = [], decoding, Unlabelled()
        self.files: list[str] = []
        for path in paths:
            if not os.path.exists(path):
                raise DataError(f"There is no {path}.")
            scan = Scan()
            found = [os.path.join(path, name) for name in walk(path, scan)] if os.path.isdir(path) else [path]
            report_skipped(path, scan.skipped)
            if not found:
                raise DataError(f"{path} holds no images.")
            self.files += found

    def __len__(self) -> int:
        return len(self.files)

    def name(self, index: int) -> str:
        return self.files[index]

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        return self.decoded(index, UNLABELLED, Path(self.files[index]).read_bytes, needed)
