"""SeaweedFS as an S3 server, behind a relay that counts, delays and spoils requests.

Both start only inside `own_network`, so that no client can reach anything else. Clients are always
given an endpoint, a region and keys.
"""

import http.client
import json
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

from tests.pacs.servers import running

WEED = shutil.which("weed")
PRIVATE, PUBLIC = "films", "open"
KEY_ID, SECRET = "AKIDOFTHETESTS", "secret-of-the-tests"
NODE_KEY_ID, NODE_SECRET = "AKIDOFTHENODE", "secret-of-the-node"
_S3, _FILER = 8333, 8888
_IDENTITIES = [
    {
        "name": "reader",
        "credentials": [
            {"accessKey": KEY_ID, "secretKey": SECRET},
            {"accessKey": NODE_KEY_ID, "secretKey": NODE_SECRET},
        ],
        "actions": ["Read", "List"],
    },
    {"name": "anonymous", "actions": ["Write", f"Read:{PUBLIC}", f"List:{PUBLIC}"]},
]


class Request(NamedTuple):
    method: str
    key: str | None  # None for a listing
    query: str
    range: str | None
    key_id: str | None  # None if it is not signed


class Relay(ThreadingHTTPServer):
    """`spoil` may answer a `Request` itself, with a status and an S3 error code."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests, self.sent, self.delay, self.spoil = [], 0, 0.0, lambda request: None

    def handle_error(self, request, client_address):
        """Workers are killed in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", _S3)

    def finish(self):
        self.upstream.close()
        super().finish()

    def do_GET(self):
        path, _, query = self.path.partition("?")
        key = unquote(path[1:].partition("/")[2]) or None
        signer = re.search(r"(?:Credential=|Bearer )([\w-]+)", self.headers["Authorization"] or "")
        request = Request(self.command, key, query, self.headers["Range"], signer and signer[1])
        self.server.requests.append(request)
        time.sleep(self.server.delay)
        if fault := self.server.spoil(request):
            # As Amazon does, it quotes what it was sent.
            status, code = fault
            body = f"<Error><Code>{code}</Code><Sent>{self.path}{self.headers}</Sent></Error>"
            body = body.encode()
            headers = [("Content-Length", str(len(body)))]
        else:
            self.upstream.request(self.command, self.path, headers=dict(self.headers))
            reply = self.upstream.getresponse()
            status, headers, body = reply.status, reply.getheaders(), reply.read()
            if reply.chunked:
                headers = [("Content-Length", str(len(body)))]
            self.server.sent += len(body) if key else 0
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


def _ask(port, method, path, body=None):
    """A 500 is tried again, as by any S3 client: the server's parts now and then reconnect."""
    for _ in range(10):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, quote(path), body)
            if (status := connection.getresponse().status) != 500:
                break
        time.sleep(0.2)
    return status


def put(objects, bucket=PRIVATE):
    """Store each content under its key, without the client that is being tested."""
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(lambda key: _ask(_S3, "PUT", f"/{bucket}/{key}", objects[key]), objects)
        assert set(done) == {200}


def delete(key, bucket=PRIVATE):
    assert _ask(_S3, "DELETE", f"/{bucket}/{key}") == 204


def environment(endpoint, home):
    """This process's variables, with only these for clouds and none for proxies."""
    foreign = ("AWS_", "GOOGLE_", "BATCHAGE_", "CLOUDSDK_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(foreign) or name.lower().endswith("_proxy"))
    }
    return kept | {
        "HOME": str(home),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_SKIP_SIGNATURE": "true",
    }


@contextmanager
def serving(folder):
    """Yield the relay of a server with two empty buckets. `weed server` looks for no update."""
    (folder / "data").mkdir(parents=True)
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    command = ["env", "WEED_MASTER_VOLUME_GROWTH_COPY_1=1", WEED]
    command += ["server", f"-dir={folder}/data", "-ip=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=32"]
    command += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    command += [f"-s3.localSocket={folder}/s3", f"-filer.localSocket={folder}/filer"]
    with running(command, [_S3, _FILER], folder / "log"), Relay() as relay:
        for bucket in (PRIVATE, PUBLIC):
            assert _ask(_FILER, "POST", f"/buckets/{bucket}/") == 201
        deadline = time.monotonic() + 120
        while True:  # until it has a volume to write to
            with suppress(AssertionError, OSError):
                put({"ready": b"yes"})
                break
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
