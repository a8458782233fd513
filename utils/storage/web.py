"""Servers that are no bucket: any web server with a packed set, and the Hugging Face hub."""

import base64
import json
import os
import re
from typing import Any
from urllib.parse import quote, unquote

from vitkiln.utils.errors import DataError, StorageError
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import Client, Object, RequestFailed, Span, import_obstore
from vitkiln.utils.storage.s3 import S3Client
from vitkiln.utils.storage.urls import Secrets, secrets_of

_HUB = re.compile(r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.*))?")
SECONDS_OF_RATE_LIMIT = 1000.0  # The hub counts requests in windows of five minutes, and other workers may use one up.


def client_for(url: str, secrets: Secrets | None = None) -> Client:
    kinds = {"hf": HubClient, "http": WebClient, "https": WebClient, "s3": S3Client}
    return kinds.get(url.partition(":")[0], Client)(url, secrets or secrets_of(url))


class WebClient(Client):
    def _connect(self, **settings: Any) -> Any:
        user, query = self._secrets
        if user:
            token = base64.b64encode(unquote(user).encode()).decode()
            settings["client_options"]["default_headers"] = {"Authorization": f"Basic {token}"}
        return import_obstore().store.HTTPStore.from_url(f"{self.url}?{query}" if query else self.url, **settings)

    def listing(self) -> list[Object]:
        """A web server lists nothing, but a packed set's pack.json says which files it has."""
        descriptions: list[Object] = []
        refusal = None
        for split in ("", "train/", "val/", "test/"):
            try:
                descriptions += filter(None, self.look_up([f"{split}pack.json"]))
            except StorageError as error:
                if "were refused" not in str(error):
                    raise
                refusal = error  # A server in front of a private bucket also refuses what is merely missing.
        if not descriptions:
            raise refusal or DataError(f"{self.url} has no train/pack.json. Only a packed set can be read over HTTP.")
        keys = []
        for description, contents in zip(descriptions, self.read(list(map(Span.whole, descriptions))), strict=True):
            try:
                described = json.loads(contents)
                numbers, kind = (
                    range(min(described["shards"], 1_000_000)),
                    "pixels" if described.get("decoded") else "tar",
                )
            except (ValueError, TypeError, KeyError):
                raise DataError(f"{self.url}/{description.key} is not from vitkiln's pack.") from None
            folder = description.key.removesuffix("pack.json")
            keys += [f"{folder}{number:06}.{suffix}" for number in numbers for suffix in ("json", kind)]
        return [*descriptions, *filter(None, self.look_up(keys))]


class HubClient(Client):
    """It reads one commit, whose files cannot change."""

    compares_etags = False
    limits_requests = True

    def __init__(self, url: str, secrets: Secrets) -> None:
        import huggingface_hub

        super().__init__(url, secrets)
        if not (named := _HUB.fullmatch(url)):
            raise DataError(
                f"{url} must be like hf://datasets/OWNER/NAME, perhaps with @REVISION and /FOLDER after it."
            )
        self._repository, self._folder = named["repository"], named["folder"] or ""
        self._endpoint, self._token = os.environ.get("HF_ENDPOINT"), huggingface_hub.get_token()
        revision = named["revision"] and unquote(named["revision"])
        self._commit = self._retrying("list", "", lambda: self._ask("dataset_info", revision=revision)).sha
        if named["revision"] != self._commit:
            log.info(f"Reading {self._repository} at its commit {self._commit}. Put that after an @ to stay on it.")

    def _ask(self, method: str, **arguments: Any) -> Any:
        from huggingface_hub import HfApi, errors

        try:
            answer = getattr(HfApi(self._endpoint), method)(self._repository, **arguments)
            return list(answer) if method == "list_repo_tree" else answer
        except errors.EntryNotFoundError:
            return []
        except errors.OfflineModeIsEnabled:
            raise DataError(f"{self.url} cannot be read while HF_HUB_OFFLINE is set.") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise DataError(f"The hub has no {self.url}, or your token may not read it.") from None
        except Exception as error:  # The hub's releases use different HTTP libraries, each with its own errors.
            raise RequestFailed(getattr(getattr(error, "response", None), "status_code", None), error) from None

    def _seconds_to_retry(self, failure: str, action: str) -> float:
        return SECONDS_OF_RATE_LIMIT if "status code: 429" in failure else super()._seconds_to_retry(failure, action)

    def _connect(self, **settings: Any) -> Any:
        from huggingface_hub import HfApi

        if self._token:
            settings["client_options"]["default_headers"] = {"Authorization": f"Bearer {self._token}"}
        url = (
            f"{HfApi(self._endpoint).endpoint}/datasets/{self._repository}/resolve/{self._commit}/{quote(self._folder)}"
        )
        return import_obstore().store.HTTPStore.from_url(url.rstrip("/"), **settings)

    def _list(self) -> list[Object]:
        arguments = {"path_in_repo": self._folder or None, "revision": self._commit, "repo_type": "dataset"}
        return [
            Object(file.path.removeprefix(self._folder).lstrip("/"), file.size, file.blob_id)
            for file in self._ask("list_repo_tree", recursive=True, **arguments)
            if hasattr(file, "blob_id")
        ]
