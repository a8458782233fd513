"""A real S3 server on loopback, behind a proxy that counts, delays and breaks requests."""

import http.client
import json
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy-secret-of-the-tests"


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def seaweed(folder):
    """Gives the port of its S3 interface."""
    from botocore.exceptions import BotoCoreError, ClientError

    identities = [
        {
            "name": "tests",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", f"-s3.config={folder}/keys.json", "-s3.port.iceberg=0", "-volume.max=1000"]
    command += ["-master.volumeSizeLimitMB=1000", *(f"-{name}={port}" for name, port in ports.items())]
    with open(folder / "log", "wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            deadline, client = time.monotonic() + 120, independent_client(ports["s3.port"])
            while True:
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                with suppress(BotoCoreError, ClientError):
                    with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
                        client.create_bucket(Bucket="tests")
                    client.put_object(Bucket="tests", Key="ready", Body=b"x" * 5000)
                    break
                time.sleep(0.1)
            yield ports["s3.port"]
        finally:
            server.kill()


def independent_client(port):
    import boto3  # Late, so that the other tests run without it.
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required", proxies={})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys)


def environment_for(port):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
    return keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}


def upload(client, folder, prefix):
    for path in sorted(Path(folder).rglob("*")):
        if path.is_file():
            client.put_object(Bucket="tests", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
    return f"s3://tests/{prefix}"


class Quiet(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def reply(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection", "date", "server"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port, self.requests = self.server_address[1], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client that is killed leaves broken connections."""

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class Proxy(Server):
    """`fault(method, path, headers)` may return 503, "drop", "short", or seconds to wait."""

    def __init__(self, upstream):
        self.upstream, self.fault = upstream, lambda *_: None
        super().__init__(_Forward)


class _Forward(Quiet):
    upstream = None

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path, self.headers)
        self.close_connection = fault in ("drop", "short")
        if fault == 503:
            self.reply(503)
        elif fault != "drop":
            time.sleep(fault if isinstance(fault, float) else 0)
            self.upstream = self.upstream or http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            answer = self.upstream.getresponse()
            data = answer.read()
            length = answer.getheader("Content-Length") if self.command == "HEAD" else len(data)
            self.reply(answer.status, answer.getheaders(), data[: len(data) // 2] if fault == "short" else data, length)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
