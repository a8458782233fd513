"""What obstore leaves to boto3 on S3: the profiles in ~/.aws, a bucket's region, and keys that are no valid path."""

import os
import re
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from vitkiln.utils.errors import StorageError
from vitkiln.utils.storage.client import Client, Object, RequestFailed, import_obstore
from vitkiln.utils.storage.urls import Secrets

_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")


class S3Client(Client):
    def __init__(self, url: str, secrets: Secrets) -> None:
        super().__init__(url, secrets)
        self._bucket, _, self._prefix = url.removeprefix("s3://").partition("/")
        self._region = os.environ.get("AWS_REGION")
        self._is_public = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")

    def _connect(self, **settings: Any) -> Any:
        """The environment comes first, then the profile. Without either, obstore asks for the machine's role."""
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
        """The service names it even where it refuses the request."""
        from botocore.exceptions import BotoCoreError, ClientError

        with suppress(BotoCoreError):
            try:
                reply = self._boto_client().head_bucket(Bucket=self._bucket)
            except ClientError as error:
                reply = error.response
            return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or None
        return None

    def _list(self) -> list[Object]:
        """obstore gives up on a whole page for one key such as `logs//a.txt`. boto3 does not, but is far slower."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return super()._list()
        except import_obstore().exceptions.InvalidPathError:
            prefix = f"{self._prefix}/" if self._prefix else ""
        try:
            pages = self._boto_client().get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            found = (each for page in pages for each in page.get("Contents", []))
            return [Object(each["Key"].removeprefix(prefix), each["Size"], each["ETag"]) for each in found]
        except ClientError as error:
            raise RequestFailed(error.response["ResponseMetadata"]["HTTPStatusCode"], error) from None
        except BotoCoreError as error:
            raise RequestFailed(None, error) from None
