"""The clients of the services that need more than obstore gives: S3, any web server, and the Hugging Face hub."""

import base64
import json
import os
import re
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import quote, unquote

from vitkiln.utils.errors import DataError, StorageError
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import Client, ObjectInfo, RequestFailed, Span, import_obstore
from vitkiln.utils.storage.urls import secrets_of

_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
_HUB = re.compile(r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.*))?")
SECONDS_OF_RATE_LIMIT = 1000.0  # The hub counts requests in windows of five minutes, and other workers may use one up.


def client_for(url: str, given_as: str = "") -> Client:
    """Return the client of the URL's service. It takes the credentials of `given_as`, if the user gave that URL."""
    if url.startswith("http"):
        return WebClient(url, *secrets_of(given_as or url))
    return {"s3": S3Client, "hf": HubClient}.get(url.partition(":")[0], Client)(url)


class S3Client(Client):
    """Adds what obstore leaves to boto3: the profiles in ~/.aws, a bucket's region, and keys that are no valid path."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._bucket, _, self._prefix = url.removeprefix("s3://").partition("/")
        self._region = os.environ.get("AWS_REGION")
        self._is_public = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")

    def _connect(self, **settings: Any) -> Any:
        """Take the settings from the environment, then from the profile. Without keys, obstore asks for a role."""
        import boto3
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
        from obstore.auth.boto3 import Boto3CredentialProvider

        try:
            files = Session()
            session, profile = boto3.Session(botocore_session=files), files.get_scoped_config()
            if profile and not (self._is_public or "AWS_ACCESS_KEY_ID" in os.environ):
                # obstore asks again in the last five minutes of this time, so always. botocore knows when to renew.
                settings["credential_provider"] = Boto3CredentialProvider(session, ttl=timedelta(minutes=5))
        except (BotoCoreError, ValueError) as error:
            raise StorageError(f"The AWS profile gives no credentials for {self.url}: {error}") from None
        endpoint = ConfiguredEndpointProvider(files.full_config, profile, "s3").provide()
        place = {"endpoint": os.environ.get("AWS_ENDPOINT", endpoint), "region": self._region or session.region_name}
        settings |= {name: value for name, value in place.items() if value}
        return super()._connect(disable_bulk_delete=True, **settings)  # Not every service has bulk deletion.

    def _boto_client(self) -> Any:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        place, config = self._store().config, Config(signature_version=UNSIGNED if self._is_public else None)
        return boto3.Session().client("s3", place.get("region"), endpoint_url=place.get("endpoint"), config=config)

    def _pause_after(self, error: Exception, action: str, key: str, failures: list[float]) -> float:
        # The reply to a HEAD request has no body, so there a wrong region may be a mere 400.
        is_misplaced = _WRONG_REGION.search(str(error)) or re.search("performing HEAD.*400 Bad Request", str(error))
        if is_misplaced and len(failures) < 3 and (region := self._ask_region()):
            self._region, self._stores = region, {}
            failures.append(time.monotonic())
            return 0
        return super()._pause_after(error, action, key, failures)

    def _ask_region(self) -> str | None:
        """Return the bucket's region. The service names it even where it refuses the request."""
        from botocore.exceptions import BotoCoreError, ClientError

        with suppress(BotoCoreError):
            try:
                reply = self._boto_client().head_bucket(Bucket=self._bucket)
            except ClientError as error:
                reply = error.response
            return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or None
        return None

    def _list(self) -> list[ObjectInfo]:
        """List with obstore or, if a key such as `logs//a.txt` stops that, with boto3, which is far slower."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return super()._list()
        except import_obstore().exceptions.InvalidPathError:
            prefix = f"{self._prefix}/" if self._prefix else ""
        try:
            pages = self._boto_client().get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            found = (each for page in pages for each in page.get("Contents", []))
            return [ObjectInfo(each["Key"].removeprefix(prefix), each["Size"], each["ETag"]) for each in found]
        except ClientError as error:
            raise RequestFailed(error.response["ResponseMetadata"]["HTTPStatusCode"], error) from None
        except BotoCoreError as error:
            raise RequestFailed(None, error) from None


class WebClient(Client):
    """Reads a packed set or weights over HTTP. `user` is as in user:password@host, and `query` may be a signature."""

    def __init__(self, url: str, user: str, query: str) -> None:
        super().__init__(url)
        self._user, self._query = user, query

    def _connect(self, **settings: Any) -> Any:
        if self._user:
            token = base64.b64encode(unquote(self._user).encode()).decode()
            settings["client_options"]["default_headers"] = {"Authorization": f"Basic {token}"}
        url = f"{self.url}?{self._query}" if self._query else self.url
        return import_obstore().store.HTTPStore.from_url(url, **settings)

    def listing(self) -> list[ObjectInfo]:
        """Return the files that each split's pack.json names. A web server itself lists nothing."""
        descriptions: list[ObjectInfo] = []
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
                numbers = range(min(described["shards"], 1_000_000))
                kind = "pixels" if described.get("decoded") else "tar"
            except (ValueError, TypeError, KeyError):
                raise DataError(f"{self.url}/{description.key} is not from vitkiln's pack.") from None
            folder = description.key.removesuffix("pack.json")
            keys += [f"{folder}{number:06}.{suffix}" for number in numbers for suffix in ("json", kind)]
        return [*descriptions, *filter(None, self.look_up(keys))]


class HubClient(Client):
    """Reads a data set of the hub at one commit, whose files cannot change."""

    compares_etags = False
    limits_requests = True

    def __init__(self, url: str) -> None:
        import huggingface_hub

        super().__init__(url)
        if not (named := _HUB.fullmatch(url)):
            raise DataError(f"{url} must be like hf://datasets/OWNER/NAME, perhaps with @REVISION and /FOLDER.")
        self._repository, self._folder = named["repository"], named["folder"] or ""
        self._endpoint = huggingface_hub.HfApi(os.environ.get("HF_ENDPOINT")).endpoint
        self._token = huggingface_hub.get_token()
        revision = named["revision"] and unquote(named["revision"])
        self._commit = self._retrying("list", "", lambda: self._ask("dataset_info", revision=revision)).sha
        if named["revision"] != self._commit:
            log.info(f"Reading {self._repository} at its commit {self._commit}. Put that after an @ to stay on it.")

    def _ask(self, method: str, **arguments: Any) -> Any:
        """Call a method of the hub's API on the repository."""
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
        if self._token:
            settings["client_options"]["default_headers"] = {"Authorization": f"Bearer {self._token}"}
        url = f"{self._endpoint}/datasets/{self._repository}/resolve/{self._commit}/{quote(self._folder)}"
        return import_obstore().store.HTTPStore.from_url(url.rstrip("/"), **settings)

    def _list(self) -> list[ObjectInfo]:
        arguments = {"path_in_repo": self._folder or None, "revision": self._commit, "repo_type": "dataset"}
        return [
            ObjectInfo(file.path.removeprefix(self._folder).lstrip("/"), file.size, file.blob_id)
            for file in self._ask("list_repo_tree", recursive=True, **arguments)
            if hasattr(file, "blob_id")
        ]
