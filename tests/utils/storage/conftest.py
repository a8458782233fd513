import io
import json
import shutil
import uuid

import pytest
import torch

from helpers import bucket
from helpers.bucket_runs import pack
from vitkiln.utils.storage import places
from vitkiln.utils.storage.copies import Copies


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on the PATH")
    with bucket.seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    opened, open_copies = [], Copies.__init__
    monkeypatch.setattr(Copies, "__init__", lambda copies, *args: open_copies(copies, *args) or opened.append(copies))
    yield
    for each in opened:
        each.close()
    places.begin_session(None)


class Bucket:
    def __init__(self, proxy, port):
        self.proxy, self.client, self.prefix = proxy, bucket.independent_client(port), uuid.uuid4().hex
        self.url = f"s3://tests/{self.prefix}"

    def upload(self, folder, name="data"):
        return bucket.upload(self.client, folder, f"{self.prefix}/{name}")

    def keys(self, name=""):
        listed = self.client.list_objects_v2(Bucket="tests", Prefix=f"{self.prefix}/{name}").get("Contents", [])
        return [each["Key"].removeprefix(f"{self.prefix}/{name}") for each in listed]

    def get(self, key):
        return self.client.get_object(Bucket="tests", Key=f"{self.prefix}/{key}")["Body"].read()

    def checkpoint(self, key):
        return torch.load(io.BytesIO(self.get(key)))

    def put(self, key, contents):
        self.client.put_object(Bucket="tests", Key=f"{self.prefix}/{key}", Body=contents)


@pytest.fixture
def s3(server, own_machine, monkeypatch):
    with bucket.Proxy(server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        yield Bucket(proxy, server)


@pytest.fixture
def mock(own_machine, monkeypatch, tmp_path):
    """Both `s3://tests` and `gs://tests`. It is also the proxy for other hosts, so no request can reach a cloud."""
    with bucket.Mock() as server:
        server.url = f"http://127.0.0.1:{server.port}"
        account = {"gcs_base_url": server.url, "disable_oauth": True}
        account |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "dummy")
        settings = bucket.environment_for(server.port) | {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}
        settings |= {"AWS_CONFIG_FILE": tmp_path / "profiles", "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys"}
        proxies = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
        for name, value in (settings | dict.fromkeys(proxies, server.url)).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        yield server


@pytest.fixture(scope="module")
def packed(small_set, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitkiln.data.pack.shards.SHARD_IMAGES", 10)
        return pack(small_set, tmp_path_factory.mktemp("packed") / "packed")
