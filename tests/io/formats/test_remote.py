"""Zarr over real HTTP and S3 servers, which the tests start on 127.0.0.1."""

import gzip
import json
import threading
import time
import warnings
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from mkcf.errors import MkcfError
from mkcf.io.dataset.loading import open_dataset
from mkcf.io.formats import zarr_files
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from tests.helpers import run, write_zarr
from tests.io import forms
from tests.io.forms import kernel, matrix_in, read, refusal

pytest.importorskip("aiohttp")


class Handler(BaseHTTPRequestHandler):
    """Serves the working folder. `fault(method, path, attempt)` may say how to fail."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path[1:])
        server.seen[self.command, path] += 1
        fault = server.fault(self.command, path, server.seen[self.command, path])
        if url.query != server.query:
            return self.send_error(403)
        if isinstance(fault, tuple):  # a status and headers, with no content
            self.send_response(fault[0])
            for name, value in {"Content-Length": 0, **fault[1]}.items():
                self.send_header(name, value)
            return self.end_headers()
        if isinstance(fault, int) or not Path(path).is_file():
            return self.send_error(fault if isinstance(fault, int) else 404)
        content, span = Path(path).read_bytes(), server.ranges and self.headers["Range"]
        size = len(content)
        if is_packed := server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            content = gzip.compress(content)
        if span:
            first, last = span.removeprefix("bytes=").split("-")
            content = content[int(first) : int(last) + 1] if first else content[-int(last) :]
        self.send_response(206 if span else 200)
        if span and first:
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
        if is_packed:
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", Path(path).stat().st_mtime_ns)
        self.end_headers()
        return self.command == "GET" and self.wfile.write(content[: -5 if fault else None])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _nothing_but_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(zarr_files, "_PAUSES", (0, 0, 0))


@pytest.fixture
def server():
    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen, server.query, server.ranges, server.compresses = Counter(), "", True, False
        server.fault = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("form", ["zarr 2", "zarr 3", "zarr shards", "zarr transposed"])
def test_failed_requests_are_tried_again(server, form):
    server.fault = lambda method, path, attempt: {1: 503, 2: "cut"}.get(attempt)
    dataset, values = read(f"{server.url}/{forms.DENSE[form](kernel())}")
    assert_array_equal(values["a"], kernel())
    assert not dataset.warnings


def test_an_empty_reply_is_tried_again(server):
    server.fault = lambda method, path, attempt: (200, {}) if attempt == 1 else None
    assert_array_equal(matrix_in(f"{server.url}/{forms.DENSE['zarr 3'](kernel())}"), kernel())


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_heeded(server, as_date):
    opens = time.time() + 1

    def fault(*_):
        later = formatdate(opens + 1, usegmt=True) if as_date else "1"
        return (429, {"Retry-After": later}) if time.time() < opens else None

    server.fault = fault
    assert_array_equal(matrix_in(f"{server.url}/{forms.zarr_array(kernel())}"), kernel())
    assert max(server.seen.values()) <= 2


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(("status", "words"), [(500, "failed 4 times"), (403, "refused access")])
def test_a_failure_is_never_a_missing_chunk(server, method, status, words):
    server.fault = lambda *request: status if request[:2] == (method, "a.zarr/c/0/2") else None
    with pytest.raises(MkcfError, match=words):
        read(f"{server.url}/{forms.zarr_array(kernel(), chunks=(10, 10))}")


def test_missing_chunks(server):
    url = f"{server.url}/{forms.zarr_array(np.eye(30), chunks=(10, 10))}"
    with open_dataset([url], ReadOptions(), Budget()) as dataset:
        assert "6 of 9 chunks" in dataset.warnings[0]
        Path("a.zarr/c/1/1").unlink()
        with pytest.raises(MkcfError, match="c/1/1 has vanished"):
            forms.values_of(dataset.inputs[0].source)
    assert "lacks chunk c/1/1" in refusal(url)
    assert "not a Zarr store" in refusal(f"{server.url}/typo.zarr")


def test_reads_overlap(server):
    url = f"{server.url}/{forms.zarr_array(kernel(), chunks=(15, 15))}"
    with open_dataset([url], ReadOptions(), Budget()) as dataset:
        all_four = threading.Barrier(4, timeout=20)
        server.fault = lambda *_: None if all_four.wait() >= 0 else 500
        tile = dataset.inputs[0].source.read(slice(0, 1), slice(0, 30), slice(0, 30))
        assert_array_equal(tile[0], kernel())


@pytest.mark.parametrize("status", [403, 405, 501])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_server_that_refuses_head(server, status, ranges):
    server.fault, server.ranges = lambda method, *_: status if method == "HEAD" else None, ranges
    url = f"{server.url}/{forms.zarr_array(np.eye(30), chunks=(10, 10))}"
    dataset, values = read(url)
    assert_array_equal(values["a"], np.eye(30))
    assert "6 of 9 chunks" in dataset.warnings[0]
    Path("a.zarr/c/1/1").write_bytes(b"")
    assert "chunk c/1/1 is empty" in refusal(url)


@pytest.mark.parametrize("form", ["zarr 3", "zarr shards"])
def test_a_server_that_compresses(server, form):
    server.compresses = True
    assert_array_equal(matrix_in(f"{server.url}/{forms.DENSE[form](kernel())}"), kernel())


def test_shards_need_ranges(server):
    server.ranges = False
    assert "part of a file" in refusal(f"{server.url}/{forms.DENSE['zarr shards'](kernel())}")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_groups_need_consolidated_metadata_or_a_path(server, zarr_format):
    path = write_zarr("my data.zarr", zarr_format=zarr_format, a=kernel(), b=kernel(seed=1))
    url = f"{server.url}/my%20data.zarr"
    assert "URL::path" in refusal(url)
    assert_array_equal(matrix_in(f"{url}::b"), kernel(seed=1))
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)
    assert list(read(url)[1]) == ["a", "b"]


def test_credentials_reach_the_server_and_nothing_else(server):
    server.query = "sig=SECRET%2F%3D&expires=1"
    path = forms.zarr_array(kernel())
    url = f"{server.url.replace('//', '//me:SECRET@')}/{path}?{server.query}"
    dataset, values = read(url)
    assert_array_equal(values["a"], kernel())
    shown = [json.dumps(dataset.fingerprint), *dataset.notes, refusal(url + "0")]
    shown.append(run("build-kernels", url).stderr)
    shown.append(stored := [file.read_text() for file in Path("kernels.zarr").rglob("*.json")])
    assert f"{server.url}/{path}" in "".join(stored)
    server.fault = lambda *_: 500
    with pytest.raises(MkcfError) as caught:
        read(url)
    assert "SECRET" not in f"{shown} {caught.value} {caught.value.__cause__}"


def test_s3(monkeypatch):
    moto, s3fs = pytest.importorskip("moto.server"), pytest.importorskip("s3fs")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": "none",
        "SHARED_CREDENTIALS_FILE": "none",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        path = write_zarr("a.zarr", (10, 10), a=kernel())
        zarr.open_group(path).create_array("b", data=kernel(seed=1), chunks=(5, 5), shards=(15, 15))
        bucket = s3fs.S3FileSystem(skip_instance_cache=True)
        bucket.mkdir("data")
        bucket.put(path, "data/a.zarr", recursive=True)
        dataset, values = read("s3://data/a.zarr")
        assert_array_equal([values["a"], values["b"]], [kernel(), kernel(seed=1)])
        assert not run("inspect", "s3://data/a.zarr").stderr  # such as of an unclosed session
        bucket.rm("data/a.zarr/a/c/0/1")
        changed, _ = read("s3://data/a.zarr", role="kernel")
        assert changed.fingerprint["inputs"] != dataset.fingerprint["inputs"]
        bucket.rm("data/a.zarr/a/c/1/1")
        assert "s3://data/a.zarr::a lacks chunk c/1/1" in refusal("s3://data/a.zarr")
        assert "not a Zarr store" in refusal("s3://data/typo.zarr")
        assert "SECRET" not in refusal("s3://key:SECRET@data/a.zarr")
    finally:
        server.stop()
