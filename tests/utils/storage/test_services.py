"""The rules that real services document, each against a mock on loopback that enforces it."""

import fcntl
import hashlib
import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

import pytest

from helpers import bucket
from helpers.bucket_runs import NO_CACHE, batches, fill
from helpers.runs import assert_same, checkpoint, train
from helpers.teachers import write_teacher
from vitkiln.data import DataError
from vitkiln.utils.errors import RunError, StorageError
from vitkiln.utils.storage import client, places, uploads
from vitkiln.utils.storage.client import Span
from vitkiln.utils.storage.services import client_for


def keys_of(bucket_client):
    return [each.key for each in bucket_client.listing()]


def test_google_is_written_to_though_it_wants_generations_and_one_write_a_second(mock, packed, monkeypatch):
    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_RENEWALS", 1.1)
    last_write, refused = {}, []

    def one_write_a_second(request):
        if request.command in ("PUT", "DELETE"):
            if time.monotonic() < last_write.get(request.key, 0) + 1:
                refused.append((request.command, request.key))
                return bucket.error_reply(429, "SlowDown")
            last_write[request.key] = time.monotonic()

    mock.rule = one_write_a_second
    with places.writing("gs://tests/run", ""):
        for text in ("first", "second"):
            (log := places.local_path("gs://tests/run") / "log_rank0.txt").write_text(text)
            places.put(log)
    assert mock.objects == {"run/log_rank0.txt": b"second"}
    assert refused and ("PUT", "run/.vitkiln-lease") not in refused
    assert_same(batches(fill(mock, packed).replace("s3", "gs")), batches(packed))


@pytest.mark.parametrize("url", ["gs://tests/run", "s3://tests/run"])
def test_a_lease_keeps_out_a_second_job_until_it_is_no_longer_renewed(mock, url, monkeypatch):
    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_RENEWALS", 0.1)
    first = uploads.Lease(client_for(url), "")
    with pytest.raises(RunError, match="Another job is writing"):
        uploads.Lease(client_for(url), "")
    first._stop.set()  # As if it were paused.
    first._thread.join()
    monkeypatch.setattr(uploads, "SECONDS_UNTIL_STALE", 0.2)
    second = uploads.Lease(client_for(url), "")
    with pytest.raises(RunError, match="has taken over"):
        first.confirm()
    first.close()
    assert mock.objects
    second.close()
    assert not mock.objects


def test_an_upload_is_not_sent_again_after_another_job_has_taken_over(mock, monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "SECONDS_UNTIL_STALE", 0)
    writer = client_for("s3://tests/run")
    lease = uploads.Lease(writer, "")

    def outage_in_which_it_is_replaced(request):
        if request.key == "run/ckpt" and mock.requests.count(("PUT", "run/ckpt")) <= 3:
            mock.objects["run/.vitkiln-lease"] = b"another job"
            return (503,)

    mock.rule = outage_in_which_it_is_replaced
    (tmp_path / "ckpt").write_bytes(b"stale")
    with pytest.raises(RunError, match="has taken over"):
        writer.put("ckpt", tmp_path / "ckpt", lease.confirm)
    lease.close()
    assert mock.objects == {"run/.vitkiln-lease": b"another job"}


def test_a_renewal_whose_reply_is_lost_keeps_the_lease(s3, monkeypatch):
    monkeypatch.setattr(uploads, "SECONDS_UNTIL_STALE", 0)
    lease = uploads.Lease(client_for(s3.url), "")
    faults = iter(["unanswered", None, "reset", "reset", "reset", "reset"])
    s3.proxy.fault = lambda *_: next(faults, None)
    lease.confirm()
    lease.close()
    assert next(faults, "all met") == "all met" and not s3.keys()


@pytest.mark.parametrize("kind", ["refused", "reset", "silent", 503])
def test_every_kind_of_request_outlasts_an_outage(s3, kind, monkeypatch, tmp_path):
    monkeypatch.setattr(client, "SECONDS_OF_SILENCE", 0.5 if kind == "silent" else 30)
    s3.put("old", b"contents")
    (tmp_path / "new").write_bytes(b"new")
    remote = client_for(s3.url)
    (old,) = remote.listing()
    s3.proxy.begin_outage(kind, 0.6)  # Longer than obstore's own retries.
    with ThreadPoolExecutor(4) as pool:
        listing, read = pool.submit(remote.listing), pool.submit(remote.read, [Span(old, 1, 2)])
        put = pool.submit(remote.put, "new", tmp_path / "new", lambda: None)
        conditional_put = pool.submit(remote.put_if_unchanged, "lease", b"ours", {})
    assert old in listing.result() and read.result() == [b"on"]
    assert put.result() and conditional_put.result() and (s3.get("new"), s3.get("lease")) == (b"new", b"ours")


def test_outages_stop_no_run(s3, packed, tmp_path):
    # Each begins with the first request that matches.
    coming = {
        r"GET .*list-type.*data": "refused",
        r"GET .*/train/\d+\.tar": "reset",
        r"PUT .*default/\.vitkiln-lease": "reset",
        r"PUT .*\.logits": 503,
        r"GET .*\.logits": 503,
        r"PUT .*ckpt_epoch": "refused",
    }
    lock = threading.Lock()

    def fault(method, path, _):
        with lock:
            if not s3.proxy.is_down and (met := [each for each in coming if re.match(each, f"{method} {path}")]):
                s3.proxy.begin_outage(coming.pop(met[0]), 0.4)

    write_teacher(tmp_path, ["ant", "bee", "cat"])
    settings = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.SAVE_MISSING": True, "TRAIN.EPOCHS": 1}
    train(packed, tmp_path / "local", settings)
    s3.proxy.fault = fault
    train(s3.upload(packed), f"{s3.url}/runs", settings, NO_CACHE)
    assert not coming and "lease" not in str(s3.keys())
    uploaded = s3.checkpoint("runs/naflexvit/default/ckpt_epoch_0.pth")
    assert_same(uploaded["model"], checkpoint(tmp_path / "local", "ckpt_epoch_0.pth")["model"])


def test_retrying_lasts_two_minutes_and_says_so(mock, monkeypatch, caplog):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(client, "time", clock := Clock())
    mock.rule = lambda _: bucket.error_reply(400, "RequestTimeout")  # obstore would retry a 503 by the real clock.
    with pytest.raises(StorageError, match=r"Cannot list s3://tests/data, even after retrying.*RequestTimeout"):
        client_for("s3://tests/data").listing()
    assert 120 <= clock.now <= 124 and "Trying for up to 120 s" in caplog.text


def test_a_slow_line_carries_large_objects_both_ways(mock, monkeypatch, tmp_path):
    part_bytes = client.PART_BYTES
    for name, value in {"PART_BYTES": 1000, "SMALL_BYTES": 100, "SECONDS_OF_RETRYING": 0}.items():
        monkeypatch.setattr(client, name, value)
    line, contents, waiting, crowds = threading.Lock(), os.urandom(12_000), [], []

    def shared_line(request):
        waiting.append(request)
        with line:
            time.sleep(len(request.body) / 50_000)
            crowds.append(len(waiting))
            waiting.pop()

    mock.rule = shared_line
    (tmp_path / "large").write_bytes(contents)
    client_for("s3://tests").put("large", tmp_path / "large", lambda: None)
    assert mock.objects["large"] == contents and len(mock.requests) == 12 + 2
    assert 8 * max(crowds) * part_bytes / client.SECONDS_A_PART < 2.3e6  # Parts that share 2.3 Mbit/s arrive in time.

    class Dripping(bucket.Quiet):
        def do_GET(self):
            self.reply(200, length=10)
            for byte in b"0123456789":
                time.sleep(0.1)
                self.wfile.write(bytes([byte]))

    monkeypatch.setattr(client, "SECONDS_OF_SILENCE", 0.8)
    with bucket.Server(Dripping) as server:
        reader = client_for(f"http://127.0.0.1:{server.port}")
        assert reader.read([Span.whole(client.ObjectInfo("slow", 10, ""))]) == [b"0123456789"]


def use_profile(monkeypatch, tmp_path, text):
    (tmp_path / "profiles").write_text(f"[profile mine]\n{text}")
    monkeypatch.setenv("AWS_PROFILE", "mine")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)


@pytest.mark.parametrize("keys_in_environment", [False, True])
@pytest.mark.parametrize("form", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"])
def test_a_profile_gives_its_endpoint_and_region(mock, form, keys_in_environment, monkeypatch, tmp_path):
    keys = "aws_access_key_id = of-profile\naws_secret_access_key = dummy"
    use_profile(monkeypatch, tmp_path, f"{keys}\nregion = auto\n{form.format(mock.url)}")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if keys_in_environment:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "of-environment")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    reader, signatures = client_for("s3://tests/data"), []
    assert reader._store().config["endpoint"] == mock.url  # Before any request.
    mock.objects["data/a"], mock.rule = b"", lambda request: signatures.append(request.headers["Authorization"])
    assert keys_of(reader) == ["a"]
    assert re.search(rf"=of-{'environment' if keys_in_environment else 'profile'}/\d+/auto/s3", signatures[0])


def test_credentials_that_expire_are_renewed(mock, monkeypatch, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"}
    keys["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 12 * 60))
    use_profile(monkeypatch, tmp_path, f"credential_process = cat {tmp_path}/issued")
    reader, mock.objects["data/a"] = client_for("s3://tests/data"), b""
    for token in ("first", "second"):
        (tmp_path / "issued").write_text(json.dumps(keys | {"SessionToken": token}))
        mock.rule = lambda request, valid=token: (
            request.headers["x-amz-security-token"] != valid and bucket.error_reply(400, "ExpiredToken")
        )
        time.sleep(0.2)
        assert keys_of(reader) == ["a"]
    mock.rule = lambda _: bucket.error_reply(400, "ExpiredToken")
    with pytest.raises(StorageError, match=r"credentials were refused.*\(ExpiredToken\)") as refusal:
        reader.listing()
    assert bucket.SECRET not in str(refusal.value)


def test_a_misspelt_profile_is_named(mock, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    with pytest.raises(StorageError, match=r"The AWS profile gives no credentials.*misspelt"):
        client_for("s3://tests/data").listing()


@pytest.mark.parametrize("refusal", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_a_bucket_in_another_region_is_found(mock, refusal):
    def in_ireland(request):
        region = [("x-amz-bucket-region", "eu-west-1")]
        if "/eu-west-1/s3/" not in request.headers["Authorization"]:
            return bucket.error_reply(*refusal, region)
        return (200, region) if request.command == "HEAD" and not request.key else None

    mock.rule = in_ireland
    mock.objects.update({"data/a": b"first", "data/b": b"second"})
    reader = client_for("s3://tests/data")
    assert reader.read(list(map(Span.whole, reader.listing()))) == [b"first", b"second"]
    assert all(client_for("s3://tests/data").look_up(["a", "b"]))


def test_keys_that_are_no_path_hide_no_other_key(mock):
    def files_of(url):
        with places.session(0):
            return [path.name for path in places.local_path(url).rglob("*.*")]

    url, mock.objects["data/train/ant/1.jpg"] = "s3://tests/data", b"image"
    odd = ["logs//a.txt", "/b.txt", "train/ant/~//notes.txt", "train/../c.txt", "line\nbreak.txt"]
    mock.objects.update({f"data/{key}": b"text" for key in odd})
    assert files_of(url) == ["1.jpg"]
    with pytest.raises(DataError, match=r"data//b\.txt"):
        files_of(url.replace("s3", "gs"))
    mock.objects["data/val//ant/lost.jpg"] = b"image"
    with pytest.raises(DataError, match=r"The key 'val//ant/lost.jpg' under s3://tests/data cannot be read"):
        files_of(url)


def test_the_cache_may_be_on_nfs(mock, packed, monkeypatch):
    """NFS turns `flock` into a lock of a byte range, which needs a file that is open in the right mode."""
    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda file, kind: fcntl.lockf(file, kind) or flock(file, kind))
    assert_same(batches(fill(mock, packed)), batches(packed))


@pytest.mark.parametrize("settings", [{}, NO_CACHE], ids=["default", "no cache"])
def test_the_hub_is_read_at_one_commit_by_whole_shards_within_its_rate_limit(mock, packed, settings, monkeypatch):
    files = {f"photos/{path.relative_to(packed)}": path.read_bytes() for path in packed.glob("*/*")}
    commit, served, refused = "c0" * 20, [], []
    monkeypatch.setattr(client, "SECONDS_OF_RETRYING", 0)  # A window of the hub's is longer than that.

    def hub(request):
        path, window = unquote(urlsplit(request.path).path), int(time.monotonic() * 2)
        if not refused or ("/resolve/" in path and [each for each, _ in served].count(window) >= 6):
            refused.append(path)
            return 429, [("RateLimit", '"resolvers";r=0;t=1')]
        if path == "/api/datasets/owner/name/revision/v1":
            return 200, (), json.dumps({"id": "owner/name", "sha": commit}).encode()
        if path == f"/api/datasets/owner/name/tree/{commit}/photos":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return 200, (), json.dumps(tree).encode()
        if path.startswith(resolve := f"/datasets/owner/name/resolve/{commit}/"):
            served.append((window, path))
            is_allowed = request.headers["Authorization"] == "Bearer dummy-token"
            return 302 if is_allowed else 401, [("Location", f"/tests/{path.removeprefix(resolve)}")]
        return None if request.key in files else (404, [("X-Error-Code", "RepoNotFound")])

    mock.objects, mock.rule = files, hub
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_TOKEN", "dummy-token")
    assert_same(batches("hf://datasets/owner/name@v1/photos", settings), batches(packed))
    assert len(refused) > 1 and len(served) <= len(files) + len(list(packed.glob("*/*.tar")))
    with pytest.raises(DataError, match="The hub has no hf://datasets/owner/other"):
        batches("hf://datasets/owner/other")
