"""A local folder that looks like a remote prefix, so that all code which recognises layouts works on it unchanged.

Small files that describe the data, such as tables and indexes, are real. Images, shards, records and checkpoints are
placeholders that take no room, and are read through a `RemoteStorage`.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from vitkiln.utils.cache import cache_folder
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import SMALL_BYTES, Client, Object, Span
from vitkiln.utils.storage.copies import Copies, exclusively, is_intact, save
from vitkiln.utils.storage.files import RemoteStorage
from vitkiln.utils.storage.table import ObjectTable

LEASE = ".vitkiln-lease"
_DESCRIBES = re.compile(
    r"\.(csv|tsv|txt|jsonl?|ndjson|ya?ml|ids|list|members|match)$|(^|/)(validation_\w+\.\w+|projection\.safetensors)$|devkit",
    re.IGNORECASE,
)
# `pack` reads these from a disk. Nothing else takes them from a URL.
_READ_WHOLE = re.compile(r"\.(zip|parquet)$", re.IGNORECASE)
_NEEDS_ITS_SIZE = re.compile(r"\.(tar|pixels|logits|embedding|patches)$", re.IGNORECASE)
_HOLDS_IMAGES = re.compile(r"\.(jpe?g|jpe|jfif|png|p[pg]m|webp|bmp|gif|tiff?|avif|tar|zip|parquet)$", re.IGNORECASE)
_NO_PATH = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


def home_of(url: str, role: str = "") -> Path:
    return cache_folder() / "remote" / f"{hashlib.sha256(os.fsencode(url)).hexdigest()[:20]}{role}"


class Mirror:
    def __init__(self, client: Client, home: Path, gigabytes: float | None, with_archives: bool = False) -> None:
        self.client, self.home, self.root, self._with_archives = client, home, home / "files", with_archives
        self.copies, self._draft = Copies(home, gigabytes), home / "syncing.draft"

    def is_real(self, key: str) -> bool:
        return bool(_DESCRIBES.search(key) or (self._with_archives and _READ_WHOLE.search(key)))

    def _listing(self) -> list[Object]:
        """A console's markers of folders are left out, and so are keys that are no path, such as `logs//a.txt`."""
        objects = []
        for each in self.client.listing():
            if not _NO_PATH.search(each.key):
                objects.append(each)
            elif _HOLDS_IMAGES.search(each.key):
                raise DataError(
                    f"The key {each.key!r} under {self.client.url} cannot be read: it has a control character, or a "
                    "part that is empty, '.' or '..'. Rename or delete it."
                )
            elif each.size:
                log.warning(f"Leaving out the key {each.key!r} under {self.client.url}, which is no valid path.")
        folders: set[str] = set()
        for folder in {each.key.rpartition("/")[0] for each in objects}:
            folders.update(map(str, Path(folder, "_").parents))
        return [
            each
            for each in objects
            if each.key not in folders
            and not each.key.endswith(LEASE)
            and (each.size or "." in each.key.rpartition("/")[2])
        ]

    def sync(self, asked: float | None = None) -> None:
        """Ranks start together, and wait here for the first. They need not list again what it has just listed."""
        asked, current = asked or time.time(), self.home / "current"
        with exclusively(self.home / "syncing"):
            if not (current.exists() and current.stat().st_mtime > asked):
                objects = self._listing()
                earlier, table = self._current_table(), ObjectTable.write(self.home, objects)
                if earlier is None or earlier.path != table.path:
                    self._drop_changed(table, earlier)
                self._add_missing(objects)
                self.copies.keep_only(objects)
                self.set_current(table)
            self.use(ObjectTable(self.home / current.read_text()))

    def use(self, table: ObjectTable) -> None:
        self.storage = RemoteStorage(self.client, table, self.root, self.copies.folder)

    def _current_table(self) -> ObjectTable | None:
        with suppress(OSError, ValueError):
            if ObjectTable.is_intact(path := self.home / (self.home / "current").read_text()):
                return ObjectTable(path)
        return None

    def set_current(self, table: ObjectTable) -> None:
        with atomic_write(self.home / "current") as file:
            file.write(table.path.name.encode())

    def _drop_changed(self, table: ObjectTable, earlier: ObjectTable | None) -> None:
        """An unchanged file is left alone, so that the indexes which watch it stay valid."""
        (self.home / "current").unlink(missing_ok=True)  # After a kill, nothing here is trusted.
        for folder, _, names in os.walk(self.root, topdown=False):
            for key in (os.path.relpath(os.path.join(folder, name), self.root) for name in names):
                if not (earlier and (now := table.find(key)) and now == earlier.find(key)):
                    os.unlink(self.root / key)
            with suppress(OSError):
                os.rmdir(folder)  # If it is empty.

    def _is_sound(self, object: Object) -> bool:
        path = self.root / object.key
        if self.is_real(object.key):
            return is_intact(path, object)
        return os.path.lexists(path) and (not _NEEDS_ITS_SIZE.search(object.key) or path.stat().st_size == object.size)

    def _add_missing(self, objects: Sequence[Object]) -> list[Object]:
        """Even if the listing is unchanged: the cache may have been cleaned or damaged. Returns those that it added."""
        missing = [each for each in objects if not self._is_sound(each)]
        if len(missing) > 10_000:
            log.info(f"Noting {len(missing):,} objects of {self.client.url}, once for this machine")
        try:
            for folder in {os.path.dirname(each.key) for each in missing}:
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            self._download([each for each in missing if self.is_real(each.key)])
            for each in missing:
                if not self.is_real(each.key):
                    self.put_placeholder(each)
        except OSError as error:
            raise DataError(
                f"Cannot note the files of {self.client.url}: {error}. Point VITKILN_CACHE elsewhere."
            ) from None
        return missing

    def _download(self, objects: list[Object]) -> None:
        small = [each for each in objects if each.size <= SMALL_BYTES]
        for chunk in (small[first : first + 256] for first in range(0, len(small), 256)):
            for each, contents in zip(chunk, self.client.read(list(map(Span.whole, chunk))), strict=True):
                save([contents], each, self.root / each.key, self._draft)
        for each in set(objects) - set(small):
            save(self.client.parts_of(each), each, self.root / each.key, self._draft)

    def put_placeholder(self, object: Object) -> None:
        with open(self.root / object.key, "wb") as file:
            file.truncate(object.size if _NEEDS_ITS_SIZE.search(object.key) else 0)

    def is_placeholder(self, key: str) -> bool:
        """By its contents, since copying the cache or changing its permissions changes every stamp."""
        with open(self.root / key, "rb") as file:
            return not (self.is_real(key) or any(file.read(1 << 16)))

    def key_of(self, path: str | Path) -> str | None:
        text, root = os.path.abspath(path), str(self.root)
        return text[len(root) + 1 :] if text == root or text.startswith(f"{root}/") else None

    def make_real(self, path: Path) -> None:
        """For a checkpoint. Its placeholder is empty."""
        with exclusively(self.home / "syncing"):
            if (
                path.is_file()
                and not path.stat().st_size
                and (object := self.storage.table.find(self.key_of(path) or ""))
            ):
                log.info(f"Downloading {self.client.url}/{object.key}")
                save(self.client.parts_of(object), object, path, self._draft)

    def keep_copies(self, paths: Iterable[str]) -> None:
        storage = self.storage

        def objects() -> Iterable[Object]:
            for path in paths:
                with suppress(FileNotFoundError):
                    yield storage.locate(path)[0]

        self.copies.fill(self.client, objects())
