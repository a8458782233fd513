"""A local folder that looks like a remote prefix, so that all code which recognises layouts works on it unchanged.

Small files that describe the data, such as tables and indexes, are downloaded. Images, shards, records and checkpoints
are placeholders that take no room, and are read through a `RemoteStorage`.
"""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vitkiln.utils.errors import AccessRefused, DataError, ModelError
from vitkiln.utils.files import atomic_write
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import Client, ObjectInfo
from vitkiln.utils.storage.copies import Copies, download, exclusively, is_intact, remote_folder
from vitkiln.utils.storage.files import ObjectTable, RemoteStorage
from vitkiln.utils.storage.services import client_for

LEASE = ".vitkiln-lease"
# Shards and a store's segments. Their placeholders have their size, which readers check.
BULK = re.compile(r"\.(tar|pixels|logits|embedding|patches)$", re.IGNORECASE)
_DESCRIBES_DATA = re.compile(
    r"\.(csv|tsv|txt|jsonl?|ndjson|ya?ml|ids|list|members|match)$|(^|/)(validation_\w+\.\w+|projection\.safetensors)$|devkit",
    re.IGNORECASE,
)
_HOLDS_IMAGES = re.compile(r"\.(jpe?g|jpe|jfif|png|p[pg]m|webp|bmp|gif|tiff?|avif|tar|zip|parquet)$", re.IGNORECASE)
_NO_PATH = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


def home_of(url: str, role: str = "") -> Path:
    """Return the URL's folder in the cache. It has another for each `role`."""
    return remote_folder() / f"{hashlib.sha256(os.fsencode(url)).hexdigest()[:20]}{role}"


class Mirror:
    """After `sync`, the folder `root` stands for the client's URL, and `storage` reads its placeholders."""

    def __init__(self, client: Client, home: Path, cache_gigabytes: float | None = 0) -> None:
        self.client, self.home, self.root = client, home, home / "files"
        self.copies, self._draft = Copies(client, home, cache_gigabytes), home / "syncing.draft"
        self._current = home / "current"  # It names the table that `root` agrees with.

    def is_downloaded(self, key: str) -> bool:
        """Return whether `sync` gives this object its contents, and not a placeholder."""
        return bool(_DESCRIBES_DATA.search(key))

    def holds(self, path: str | Path) -> bool:
        return f"{os.path.abspath(path)}/".startswith(f"{self.root}/")

    def key_of(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root)

    def sync(self, unless_since: float = math.inf) -> None:
        """List the prefix and bring `root` up to date, unless another process has done so since that time."""
        with exclusively(self.home / "syncing"):
            if not (self._current.exists() and self._current.stat().st_mtime > unless_since):
                self._update(self._listing())
            table = ObjectTable(self.home / self._current.read_text())
        self.storage = RemoteStorage(self.client, table, self.root, self.copies)

    def _listing(self) -> list[ObjectInfo]:
        """Return the objects that can be files: no marker of a folder, and no key such as `logs//a.txt`."""
        objects = []
        for info in self.client.listing():
            if not _NO_PATH.search(info.key):
                objects.append(info)
            elif _HOLDS_IMAGES.search(info.key):
                raise DataError(
                    f"The key {info.key!r} under {self.client.url} cannot be read: it has a control character, or a "
                    "part that is empty, '.' or '..'. Rename or delete it."
                )
            elif info.size:
                log.warning(f"Leaving out the key {info.key!r} under {self.client.url}, which is no valid path.")
        folders: set[str] = set()
        for folder in {os.path.dirname(info.key) for info in objects}:
            folders.update(map(str, Path(folder, "_").parents))

        def marks_a_folder(info: ObjectInfo) -> bool:
            return info.key in folders or not (info.size or "." in os.path.basename(info.key))

        return [info for info in objects if not (marks_a_folder(info) or info.key.endswith(LEASE))]

    def _update(self, objects: Sequence[ObjectInfo]) -> None:
        """Write what has changed, or has been damaged here. The indexes that watch the other files stay valid."""
        earlier, table = self._trusted_table(), ObjectTable.write(self.home, objects)
        is_unchanged = earlier is not None and earlier.path == table.path
        if not is_unchanged:
            self._current.unlink(missing_ok=True)  # After a kill, nothing here is trusted.
            self._remove_others(table)

        def is_current(info: ObjectInfo) -> bool:
            return earlier is not None and (is_unchanged or earlier.find(info.key) == info) and self._is_sound(info)

        self._write_files([info for info in objects if not is_current(info)])
        self.copies.keep_only(objects)
        with atomic_write(self._current) as file:
            file.write(table.path.name.encode())

    def _trusted_table(self) -> ObjectTable | None:
        """Return the listing from which the files under `root` were made, if that is known."""
        with suppress(OSError, ValueError):
            if ObjectTable.is_intact(path := self.home / self._current.read_text()):
                return ObjectTable(path)
        return None

    def _remove_others(self, table: ObjectTable) -> None:
        for folder, _, names in os.walk(self.root, topdown=False):
            for path in (os.path.join(folder, name) for name in names):
                if not table.find(self.key_of(path)):
                    os.unlink(path)
            with suppress(OSError):
                os.rmdir(folder)  # If it is empty.

    def _is_sound(self, info: ObjectInfo) -> bool:
        path = self.root / info.key
        if self.is_downloaded(info.key):
            return is_intact(path, info)
        return os.path.lexists(path) and (not BULK.search(info.key) or path.stat().st_size == info.size)

    def _write_files(self, objects: Sequence[ObjectInfo]) -> None:
        if len(objects) > 10_000:
            log.info(f"Noting {len(objects):,} objects of {self.client.url}, once for this machine")
        try:
            for folder in {os.path.dirname(info.key) for info in objects}:
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            self._download([info for info in objects if self.is_downloaded(info.key)])
            for info in objects:
                if not self.is_downloaded(info.key):
                    self._write_placeholder(info)
        except OSError as error:
            raise DataError(
                f"Cannot note the files of {self.client.url}: {error}. Point VITKILN_CACHE elsewhere."
            ) from None

    def _download(self, objects: Sequence[ObjectInfo]) -> None:
        download(self.client, objects, lambda info: self.root / info.key, self._draft)

    def _write_placeholder(self, info: ObjectInfo) -> None:
        path = self.root / info.key
        path.unlink(missing_ok=True)  # So that an index which watches the folder sees the change.
        with open(path, "wb") as file:
            file.truncate(info.size if BULK.search(info.key) else 0)

    def fetch(self, path: Path) -> bool:
        """Download the object, if the path is its empty placeholder. Return whether it was."""
        with exclusively(self.home / "syncing"):
            info = self.storage.table.find(self.key_of(path))
            if not (info and path.is_file() and path.stat().st_size == 0):
                return False
            log.info(f"Downloading {self.client.url}/{info.key}")
            self._download([info])
            return True


class PackingMirror(Mirror):
    """For `pack`, which reads zips and parquet files from a disk. Its home goes when its copies are closed."""

    def __init__(self, url: str) -> None:
        super().__init__(client_for(url), home_of(url, f"-packing-{os.getpid()}"))

    def is_downloaded(self, key: str) -> bool:
        return super().is_downloaded(key) or key.lower().endswith((".zip", ".parquet"))


class WeightsMirror(Mirror):
    """Holds only the weights that a URL means, and the files that go with them. It needs no right to list."""

    def __init__(self, url: str) -> None:
        folder, _, name = url.rpartition("/")
        if name.endswith(".onnx"):
            self._choices = [[name, f"{name}.data"]]
        elif name.endswith(".safetensors"):
            self._choices = [[name, "config.json"]]
        elif name.lower().endswith((".pth", ".pt", ".ckpt", ".bin", ".onnx", ".safetensors")):
            self._choices = [[name]]
        else:  # A run's folder, or an export.
            folder, name = url, ""
            self._choices = [
                ["ckpt_best.pth"],
                ["model.safetensors", "config.json", "preprocessor_config.json"],
            ]
        super().__init__(client_for(folder, given_as=url), home_of(url, "-weights"))
        self._url, self._name = url, name

    def is_downloaded(self, key: str) -> bool:
        return True

    def _listing(self) -> list[ObjectInfo]:
        for names in self._choices:
            weights, *companions = self.client.look_up(names)
            if weights and names[0].endswith(".pth"):
                with suppress(AccessRefused):  # As with a URL that is signed for the checkpoint alone.
                    companions += self.client.look_up(["calibration.safetensors"])
            if weights:
                return [weights, *filter(None, companions)]
        raise ModelError(f"There are no weights at {self._url}.")

    def weights(self) -> Path:
        """Return the file that the URL names, a run's best checkpoint, or an export's folder."""
        best = self.root / "ckpt_best.pth"
        return best if best.exists() else self.root / self._name
