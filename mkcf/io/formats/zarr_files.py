"""Where a Zarr store's bytes come from: a folder, a zip file or a URL.

A request that fails is never taken for a missing chunk.
"""

import itertools
import json
import math
import os
import threading
import time
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from mkcf.errors import InputError, MkcfError
from mkcf.io.sources import limits
from mkcf.io.specs import redact

METADATA = ("zarr.json", ".zarray", ".zgroup")
T = TypeVar("T")

_PAUSES = (0.1, 0.3, 1, 3)  # seconds before each further try
_LONGEST_PAUSE = 300  # seconds, whatever a server asks for
_SILENCE = 60  # seconds without a byte that count as a failure
_SIZE_REQUESTS = 32  # how many files are asked for their size at once


class Files(ABC):
    """The files of one store, each known by its key: its path from the store's root."""

    requests = 1  # how many reads are worth having in flight

    @abstractmethod
    def read(self, key: str, span: slice) -> bytes | None:
        """Part of a file, or None if there is no such file."""

    @abstractmethod
    def children(self, path: str) -> Iterable[str]:
        """The names of the folders in `path`."""

    @abstractmethod
    def sizes(self, path: str, expected: Iterable[str]) -> Iterable[tuple[str, int, object]]:
        """Each file below `path`: its key from there, its size, and its time or checksum.

        A store that cannot list its files looks for the `expected` keys.
        """


class Folder(Files):
    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def read(self, key: str, span: slice) -> bytes | None:
        try:
            with (self._root / key).open("rb") as file:
                return _part(file, span, os.fstat(file.fileno()).st_size)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, path: str) -> Iterable[str]:
        return (child.name for child in (self._root / path).iterdir() if child.is_dir())

    def sizes(self, path: str, expected: Iterable[str]) -> Iterator[tuple[str, int, object]]:
        top = str(self._root / path)
        for folder, _, names in os.walk(top, followlinks=True):
            for name in names:
                status = Path(folder, name).stat()
                yield f"{folder}/{name}"[len(top) + 1 :], status.st_size, status.st_mtime_ns


class Zip(Files):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._entries = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        self._lock = threading.Lock()

    def root(self) -> str | None:
        """Where the hierarchy starts: `zip -r` puts it in a folder."""
        found = (key.rpartition("/") for key in self._entries)
        return min((path for path, _, name in found if name in METADATA), key=len, default=None)

    def read(self, key: str, span: slice) -> bytes | None:
        if key not in self._entries:
            return None
        with self._lock, self._archive.open(key) as file:
            return _part(file, span, self._entries[key].file_size)

    def children(self, path: str) -> Iterable[str]:
        return {key.partition("/")[0] for key, _, _ in self.sizes(path, ()) if "/" in key}

    def sizes(self, path: str, expected: Iterable[str]) -> Iterator[tuple[str, int, object]]:
        prefix = join(path, "")
        for key, info in self._entries.items():
            if key.startswith(prefix):
                yield key.removeprefix(prefix), info.file_size, info.CRC


def _part(file: IO[bytes], span: slice, size: int) -> bytes:
    start, stop, _ = span.indices(size)
    file.seek(start)
    return file.read(stop - start)


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def read_json(files: Files, key: str, origin: str) -> dict[str, Any] | None:
    text = files.read(key, slice(None, limits.METADATA_BYTES + 1))
    if text is None:
        return None
    limits.check(origin, "or more bytes of metadata", len(text), limits.METADATA_BYTES)
    return dict(json.loads(text))


def open_url(url: str, stack: ExitStack) -> Files:
    origin = redact(url)
    scheme = urlsplit(url).scheme
    if scheme not in ("http", "https", "s3", "gs"):
        raise InputError(f"{origin}: mkcf reads URLs that start with s3://, gs:// or https://.")
    try:
        return _Http(url, stack) if scheme.startswith("http") else _Bucket(url)
    except ImportError as error:
        raise InputError(f"Reading {origin} needs an extra: pip install 'mkcf[remote]'.") from error


class EmptyReply(Exception):
    """A server sent no bytes, and no error."""


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks us to wait. It may give a number or a date."""
    stated = headers.get("Retry-After", "").strip()
    date = parsedate_tz(stated)
    if date:
        return min(mktime_tz(date) - time.time(), _LONGEST_PAUSE)
    return min(float(stated), _LONGEST_PAUSE) if stated.isdecimal() else 0


class _Remote(Files):
    requests = 8

    def __init__(self, url: str) -> None:
        self.origin = redact(url)
        self._surveyed: set[int] = set()  # the hashes of the keys that `sizes` has found

    @abstractmethod
    def _fetch(self, key: str, span: slice) -> bytes:
        """Part of a file. A span with no start is the whole file, or as much as its stop allows."""

    def read(self, key: str, span: slice) -> bytes | None:
        def fetch() -> bytes:
            content = self._fetch(key, span)
            if not content:  # No file of a store is empty, but an overloaded server's reply may be.
                raise EmptyReply
            return content

        content = self._ask(key, fetch)
        if content is None and hash(key) in self._surveyed:
            raise MkcfError(f"Chunk {key} has vanished from {self.origin}. Run the command again.")
        return content

    def _ask(self, key: str, request: Callable[[], T]) -> T | None:
        """Try a request several times. None only if the server says that there is no such file."""
        asked_pause = 0.0
        for pause in (0, *_PAUSES):
            time.sleep(max(pause, asked_pause))
            try:
                return request()
            except FileNotFoundError:
                return None
            except MkcfError:
                raise
            except Exception as error:
                # A library's own message may quote the signed URL, so it is never shown.
                status = getattr(error, "status", None)
                cause = f"HTTP {status}" if status else type(error).__name__
                asked_pause = _retry_after(getattr(error, "headers", None) or {})
                is_denied = isinstance(error, PermissionError) or "Credential" in cause
            if is_denied or status in (401, 403):
                public = "; a public bucket needs FSSPEC_S3_ANON=true" * (self.origin[:2] == "s3")
                raise InputError(
                    f"{self.origin} refused access to {key} ({cause}). "
                    f"Check the credentials{public}."
                )
        raise MkcfError(
            f"Fetching {key} from {self.origin} failed {len(_PAUSES) + 1} times ({cause}). "
            "Check the connection, and run the command again."
        )


class _Bucket(_Remote):
    """S3 and Google Cloud Storage, with the credentials that their own tools would use."""

    def __init__(self, url: str) -> None:
        import fsspec

        if url != redact(url):
            raise InputError(f"{redact(url)}: give credentials in the environment, not in the URL.")
        super().__init__(url)
        # An instance of our own, which closes its connections when it is let go.
        self._bucket, root = fsspec.url_to_fs(
            url, skip_instance_cache=True, use_listings_cache=False
        )
        self._root = root.rstrip("/")

    def _fetch(self, key: str, span: slice) -> bytes:
        path = join(self._root, key)
        return bytes(self._bucket.cat_file(path, start=span.start or 0, end=span.stop))

    def children(self, path: str) -> Iterable[str]:
        found = self._ask(path, partial(self._bucket.ls, join(self._root, path), detail=True))
        folders = (entry["name"] for entry in found or () if entry["type"] == "directory")
        return [name.rstrip("/").rpartition("/")[2] for name in folders]

    def sizes(self, path: str, expected: Iterable[str]) -> Iterator[tuple[str, int, object]]:
        top = join(self._root, path).rstrip("/")
        found = self._ask(path, partial(self._bucket.find, top, detail=True)) or {}
        for name, entry in found.items():
            self._surveyed.add(hash(name[len(self._root) + 1 :]))
            yield name[len(top) + 1 :], entry["size"], entry.get("ETag") or entry.get("etag")


class _Response(NamedTuple):
    headers: Mapping[str, str]
    content: bytes


class _Http(_Remote):
    """Uses aiohttp directly, because fsspec's own calls report any failure as a missing file."""

    def __init__(self, url: str, stack: ExitStack) -> None:
        import aiohttp
        import fsspec.asyn
        import yarl

        super().__init__(url)
        base, mark, query = url.partition("?")
        root = quote(base.rstrip("/"), safe="%/:@[]!$&()*+,;=~")
        self._root = root
        self._query = mark + query
        self._exact_url = partial(yarl.URL, encoded=True)  # a signature must stay as it is
        self._run: Callable[..., Any] = partial(fsspec.asyn.sync, fsspec.asyn.get_loop())
        self._known_key = ""  # of a file that has been fetched

        async def new_session() -> Any:
            return aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE),
                headers={"Accept-Encoding": "identity"},  # a range must count the stored bytes
                trust_env=True,
            )

        self._session = self._run(new_session)
        stack.callback(self._run, self._session.close)

    async def _request(self, method: str, key: str, span: slice, limit: float) -> _Response:
        """The answer to one request, with little more than `limit` bytes of its content."""
        headers = {}
        if span.start is not None:
            last = "" if span.start < 0 else f"-{'' if span.stop is None else span.stop - 1}"
            headers["Range"] = f"bytes={span.start}{last}"
        url = self._exact_url(f"{self._root}/{quote(key)}{self._query}")
        async with self._session.request(method, url, headers=headers) as response:
            if response.status == 404:
                raise FileNotFoundError
            if response.status == 416 and not limit:  # an empty file has no first byte
                return _Response({"Content-Length": "0"}, b"")
            response.raise_for_status()
            if headers and limit and response.status != 206:
                raise InputError(
                    f"{self.origin} is sharded, but its server cannot send part of a file. "
                    "Download the store."
                )
            pieces = []
            size = 0
            while size < limit and not response.content.at_eof():
                pieces.append(await response.content.readany())
                size += len(pieces[-1])
            return _Response(response.headers, b"".join(pieces))

    def _fetch(self, key: str, span: slice) -> bytes:
        response: _Response = self._run(self._request, "GET", key, span, span.stop or math.inf)
        self._known_key = key
        return response.content

    @cached_property
    def _size_request(self) -> tuple[str, slice]:
        """HEAD if the server answers it, and otherwise GET of one byte. Signed URLs need GET."""
        try:
            self._run(self._request, "HEAD", self._known_key, slice(None), 0)
        except Exception:
            return "GET", slice(0, 1)
        return "HEAD", slice(None)

    def children(self, path: str) -> Iterable[str]:
        format_2 = read_json(self, ".zmetadata", self.origin)
        format_3 = (read_json(self, "zarr.json", self.origin) or {}).get("consolidated_metadata")
        if format_2:
            keys = [key.rpartition("/")[0] for key in format_2["metadata"]]
        elif format_3:
            keys = list(format_3["metadata"])
        else:
            raise InputError(
                f"{self.origin} is a group, which HTTP cannot list. Name each array as "
                "URL::path, or run zarr.consolidate_metadata on the store."
            )
        return {name for parent, _, name in (k.rpartition("/") for k in keys) if parent == path}

    def sizes(self, path: str, expected: Iterable[str]) -> Iterator[tuple[str, int, object]]:
        method, span = self._size_request

        def ask(key: str) -> tuple[str, int, object] | None:
            """A size of zero may be an empty reply, so it is believed only if it stays."""
            request = partial(self._run, self._request, method, join(path, key), span, 0)
            for pause in (0, *_PAUSES):
                time.sleep(pause)
                response = self._ask(join(path, key), request)
                if response is None:
                    return None
                headers = response.headers
                stated = headers.get("Content-Range") or headers.get("Content-Length", "")
                size = stated.rpartition("/")[2]  # which a server need not know
                if size != "0":
                    break
            self._surveyed.add(hash(join(path, key)))
            version = headers.get("ETag") or headers.get("Last-Modified")
            return key, int(size) if size.isdecimal() else 1, version

        keys = iter(expected)
        with ThreadPoolExecutor(_SIZE_REQUESTS) as pool:
            for first in keys:
                some = [first, *itertools.islice(keys, _SIZE_REQUESTS - 1)]
                yield from filter(None, pool.map(ask, some))
