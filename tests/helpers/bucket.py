"""A real S3 server on loopback, a proxy that counts, delays and breaks requests, and a mock of other services."""

import hashlib
import http.client
import json
import socket
import struct
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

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
    keys |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}"}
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
    """`fault(method, path, headers)` may return 503, "drop", "short", "unanswered", or seconds to wait."""

    def __init__(self, upstream):
        self.upstream, self.fault, self.is_down = upstream, lambda *_: None, None
        super().__init__(_Forward)

    def begin_outage(self, kind, seconds):
        """`kind` is "refused", "reset", "silent" or 503."""
        self.is_down, self._end = kind, threading.Timer(seconds, self._end_outage)
        if kind == "refused":
            self.shutdown()
            self.socket.close()
        self._end.start()

    def _end_outage(self):
        if self.is_down == "refused":
            self.socket = socket.create_server(("127.0.0.1", self.port), backlog=self.request_queue_size)
            threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        self.is_down = None


class _Forward(Quiet):
    upstream = None

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path, self.headers)
        fault = self.server.is_down or fault
        self.close_connection = isinstance(fault, str)
        if fault == 503:
            self.reply(503)
        elif fault == "silent":
            self.rfile.read()  # Until the client gives up.
        elif fault in ("refused", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault != "drop":
            time.sleep(fault if isinstance(fault, float) else 0)
            self.upstream = self.upstream or http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            answer = self.upstream.getresponse()
            data = answer.read()
            length = answer.getheader("Content-Length") if self.command == "HEAD" else len(data)
            if fault != "unanswered":
                data = data[: len(data) // 2] if fault == "short" else data
                self.reply(answer.status, answer.getheaders(), data, length)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


def error_reply(status, code, headers=()):
    return status, headers, f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Token>{SECRET}</Token></Error>'.encode()


class Mock(Server):
    """The bucket `tests` in memory, in the XML interface that S3 and Google's service share.

    `rule(request)` sees each request first, and may return its reply.
    """

    def __init__(self):
        self.objects, self.generations, self.parts, self.rule = {}, {}, {}, lambda _: None
        self.lock = threading.Lock()
        super().__init__(_InMemory)


class _InMemory(Quiet):
    def do_GET(self):
        url = urlsplit(self.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.key, self.query = unquote(url.path).removeprefix("/tests")[1:], parse_qs(url.query, True)
        self.server.requests.append((self.command, self.key))
        if not (reply := self.server.rule(self)):
            with self.server.lock:
                reply = self.write() if self.command in ("PUT", "POST") else self.read()
        self.reply(*reply)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def described(self, key):
        etag, generation = hashlib.md5(self.server.objects[key]).hexdigest(), self.server.generations.get(key, 1)
        return {"ETag": f'"{etag}"', "x-goog-generation": str(generation), "Last-Modified": self.date_time_string(0)}

    def listing(self):
        prefix, name = self.query.get("prefix", [""])[0], quote if "encoding-type" in self.query else escape
        rows = [
            f"<Contents><Key>{name(key)}</Key><Size>{len(data)}</Size><ETag>{self.described(key)['ETag']}</ETag>"
            "<LastModified>1970-01-01T00:00:00Z</LastModified></Contents>"
            for key, data in sorted(self.server.objects.items())
            if key.startswith(prefix)
        ]
        encoding = "<EncodingType>url</EncodingType>" if name is quote else ""
        return 200, (), f"<ListBucketResult>{encoding}{''.join(rows)}</ListBucketResult>".encode()

    def read(self):
        if not self.key:
            return self.listing()
        if (data := self.server.objects.get(self.key)) is None:
            return error_reply(404, "NoSuchKey")
        if self.command == "DELETE":
            del self.server.objects[self.key]
            return (204,)
        if not self.headers["Range"]:
            return 200, self.described(self.key).items(), data
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        span = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 206, (self.described(self.key) | span).items(), data[first : last + 1]

    def write(self):
        server, key, contents = self.server, self.key, self.body
        if "uploads" in self.query:
            return 200, (), b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        if "partNumber" in self.query:
            server.parts.setdefault(key, {})[int(self.query["partNumber"][0])] = contents
            return 200, [("ETag", '"part"')]
        if "uploadId" in self.query:
            contents = b"".join(part for _, part in sorted(server.parts.pop(key).items()))
        now = self.described(key) if key in server.objects else {"ETag": "", "x-goog-generation": "0"}
        conditions = {"If-Match": now["ETag"], "x-goog-if-generation-match": now["x-goog-generation"]}
        if (self.headers["If-None-Match"] and now["ETag"]) or any(
            self.headers.get(name, value) != value for name, value in conditions.items()
        ):
            return error_reply(412, "PreconditionFailed")
        server.objects[key], server.generations[key] = contents, time.time_ns()
        described = self.described(key)
        body = f"<CompleteMultipartUploadResult><ETag>{described['ETag']}</ETag></CompleteMultipartUploadResult>"
        return 200, described.items(), body.encode() if self.command == "POST" else b""
