"""Bounded reads and atomic writes, for paths and fsspec URLs alike."""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from autolayout.errors import printable, summary
from autolayout.settings import Location
from autolayout.support.files import drafts
from autolayout.support.files.json_text import FileError
from autolayout.support.interrupts import own
from autolayout.units import format_bytes

T = TypeVar("T")

TRANSFER_SECONDS = 120.0
# By then, a write that another machine had already begun has arrived too.
SETTLING_SECONDS = 2.0

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+")
_BLOCK_BYTES = 2**20
_WEB = ("http://", "https://")
_S3 = ("s3://", "s3a://")
# These show an object only once it is complete, and have no cheap rename.
_OBJECT_STORES = (*_WEB, *_S3, "gs://", "gcs://", "az://", "abfs://", "hf://")
_CACHES = ("filecache", "simplecache", "blockcache", "cached")


class MissingFileError(FileError, FileNotFoundError):
    """Nothing is at that path or URL."""


def is_url(location: Location) -> bool:
    return _URL.match(os.fspath(location)) is not None


def absolute(location: Location) -> str:
    """A name for the location that survives a change of the working folder."""
    text = os.fspath(location)
    if is_url(text):
        return text
    return os.path.abspath(os.path.expanduser(text)) + (os.sep if text.endswith("/") else "")


def uncached(location: str) -> str:
    """A URL without fsspec's caching layers, such as `filecache::`."""
    *layers, last = location.split("::")
    return "::".join([*(layer for layer in layers if layer not in _CACHES), last])


def display_name(location: Location) -> str:
    """The location for a message: a URL loses its password and its query, often a signature."""
    text = os.fspath(location)
    return printable(_SECRETS.sub("", text) if is_url(text) else text)


def in_background(work: Callable[[], T]) -> "futures.Future[T]":
    """Start `work` in a thread that cannot keep the process from ending, as a pool's would."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except own(Exception) as error:
            future.set_exception(error)

    threading.Thread(target=run, name="autolayout-read", daemon=True).start()
    return future


def read_bytes(location: Location, limit: int) -> bytes:
    """The content of a file of at most `limit` bytes."""
    with _explained(location, "read"):
        if is_url(location):
            return _in_time(lambda: _read_url(os.fspath(location), limit))
        with open(os.path.expanduser(location), "rb") as file:
            return _read_within(file, os.fstat(file.fileno()).st_size, limit)


def folder_members(location: Location) -> list[str] | None:
    """The JSON files in a folder, or None if the location is no folder."""
    text = os.fspath(location)
    with _explained(location, "read"):
        if text.startswith(_WEB):
            return None
        names = _in_time(lambda: _list_url(text)) if is_url(text) else _list_path(text)
    if names is None:
        return None
    wanted = (name for name in names if name.lower().endswith(".json") and name[0] != ".")
    return [f"{text.rstrip('/')}/{name}" for name in sorted(wanted)]


def replace_bytes(location: str, data: bytes, is_unchanged: Callable[[], bool]) -> bool:
    """Replace a file as a whole, unless another writer comes first. Returns whether it wrote.

    `is_unchanged` says whether the file still has the content that `data` was made from. A server
    may ignore the condition of a write, so this returns only once rival writes have had time to
    arrive. The caller then reads the file again.
    """
    with _explained(location, "written"):
        if not is_url(location):
            return drafts.replace(Path(location).expanduser().resolve(), data, is_unchanged)
        from fsspec.implementations.local import LocalFileSystem

        system, path = _file_system(location)
        if isinstance(system, LocalFileSystem):
            return drafts.replace(Path(path).resolve(), data, is_unchanged)
        start = time.monotonic()
        has_written = _replace_remote(location, data, is_unchanged)
        if has_written:
            time.sleep(SETTLING_SECONDS + 2 * (time.monotonic() - start))
        return has_written


def _replace_remote(url: str, data: bytes, is_unchanged: Callable[[], bool]) -> bool:
    system, path = _file_system(url)
    if not url.startswith(_OBJECT_STORES):
        draft = f"{path}.{uuid.uuid4().hex}.tmp"
        system.pipe_file(draft, data)
        if not is_unchanged():
            system.rm_file(draft)
            return False
        system.mv(draft, path)
        return True
    # The version comes first, so that it is no newer than the content that is compared.
    if condition := _only_over_this_version(url, len(data)):
        if not is_unchanged():
            return False
        try:
            system.pipe_file(path, data, **condition)
        except own(Exception):  # Another writer came first, or the server refuses conditions.
            time.sleep(SETTLING_SECONDS / 4)
        else:
            return True
    if not is_unchanged():
        return False
    system.pipe_file(path, data)
    return True


def _only_over_this_version(url: str, nbytes: int) -> dict[str, Any]:
    """The options of a write that fails if the object changes from now on, if there are any."""
    if not url.startswith((*_WEB, *_S3)):
        return {}
    system, path = _file_system(url)
    try:
        tag = _in_time(lambda: system.info(path)).get("ETag")
    except own(FileNotFoundError):
        return {"headers": {"If-None-Match": "*"}} if url.startswith(_WEB) else {"mode": "create"}
    if not tag or tag.startswith("W/"):  # A weak tag matches nothing.
        return {}
    if url.startswith(_WEB):
        return {"headers": {"If-Match": tag}}
    return {"IfMatch": tag, "chunksize": nbytes}  # In parts, the upload would lose its condition.


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    options = {}
    if web := next((part for part in url.split("::") if part.startswith(_WEB)), None):
        # Unasked, aiohttp ignores the proxy variables. An option hides fsspec's configured one.
        protocol = web.partition(":")[0]
        configured = fsspec.config.apply_config(fsspec.get_filesystem_class(protocol), {})
        client = {"trust_env": True, **(configured.get("client_kwargs") or {})}
        options[protocol] = {"client_kwargs": client}
    system, path = fsspec.core.url_to_fs(url, **options)
    system.invalidate_cache()
    return system, path


def _list_path(path: str) -> list[str] | None:
    path = os.path.expanduser(path)
    return os.listdir(path) if os.path.isdir(path) else None


def _list_url(url: str) -> list[str] | None:
    system, path = _file_system(url)
    if url.lower().endswith(".json") or not system.isdir(path):
        return None
    return [name.rpartition("/")[2] for name in system.ls(path, detail=False)]


def _read_url(url: str, limit: int) -> bytes:
    system, path = _file_system(url)
    # Without blocks a web server need not support ranges.
    with system.open(path, "rb", **({"block_size": 0} if url.startswith(_WEB) else {})) as file:
        return _read_within(file, getattr(file, "size", None) or 0, limit)


def _read_within(file: BinaryIO, size: int, limit: int) -> bytes:
    """`size` may understate: a pipe or a web server need not announce one."""
    data = bytearray()
    while max(size, len(data)) <= limit:
        if not (block := file.read(_BLOCK_BYTES)):
            return bytes(data)
        data += block
    raise OSError(f"it is larger than the limit of {format_bytes(limit)}")


def _in_time(work: Callable[[], T]) -> T:
    future = in_background(work)
    if not futures.wait([future], TRANSFER_SECONDS).done:
        raise OSError(f"no complete answer in {TRANSFER_SECONDS:g} s")
    return future.result()


@contextlib.contextmanager
def _explained(location: Location, verb: str) -> Iterator[None]:
    """Each fsspec back end has exceptions of its own; all become a `FileError`."""
    name = display_name(location)
    try:
        yield
    except FileError:
        raise
    except own(Exception) as error:
        cause: BaseException = error
        if isinstance(error, FileNotFoundError) and os.fspath(location).startswith(_WEB):
            # fsspec reports every failure of a web request as a missing file.
            cause = error.__cause__ or error
        missing = isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404
        if missing and verb == "read":
            raise MissingFileError(f"{name} does not exist") from None
        plain = type(cause) is OSError or getattr(cause, "strerror", None)
        reason = (getattr(cause, "strerror", None) or str(cause)) if plain else summary(cause)
        reason = printable(_SECRETS.sub("", reason))
        raise FileError(f"{name} cannot be {verb}: {reason}") from None
