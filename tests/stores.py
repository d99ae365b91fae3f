"""A bucket and a web server on 127.0.0.1, as fixtures."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest


@pytest.fixture
def bucket(monkeypatch):
    import moto.backends
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    dummies = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in {**dummies, "AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    s3 = fsspec.filesystem("s3")
    s3.mkdir("bank")
    yield s3
    moto.backends.get_backend("s3").reset()  # the servers of one process share their objects
    server.stop()


@pytest.fixture
def web():
    """Serves `files` by path, with these `headers`. `status` may turn a request into a failure."""
    site = SimpleNamespace(files={}, headers={}, status=lambda request: None, sized=True, sent=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            whole = site.files.get(self.path.partition("?")[0])
            if status := site.status(self) or (404 if whole is None else None):
                return self.send_error(status)
            span = self.headers.get("Range", "").removeprefix("bytes=") if site.sized else ""
            start, last = map(int, span.split("-")) if span else (0, len(whole) - 1)
            body = whole[start : last + 1]
            self.send_response(206 if span else 200)
            sizes = {"Content-Length": len(body), "Content-Range": f"bytes {start}-{last}/{len(whole)}"}
            for name, value in (site.headers | (sizes if site.sized else {})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                site.sent += len(body)
                with suppress(ConnectionError):
                    self.wfile.write(body)
            return None

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        site.host = f"127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()
