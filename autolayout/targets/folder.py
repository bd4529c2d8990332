"""The kernel folder: built kernels and saved graphs. Importing this does not load torch.

A file is called `<key>-<checksum>.so` or `.pickle`. It appears complete or not at all, and is never
written again. What it holds is code, so only a folder that nobody else can write to is used.
"""

import functools
import hashlib
import itertools
import os
import re
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from autolayout.errors import printable, warn_once
from autolayout.support.interrupts import own, suppress

SIZE_LIMIT = 256 << 20

_FILE = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})\.(?:so|pickle)")
_DRAFT = re.compile(r"\.draft-[0-9a-f]{32}")
_DRAFT_SECONDS = 3600  # An older one is that of a process that was killed.
_WRITES_PER_TRIM = 64


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def kernel_folder(named: str | None) -> "KernelFolder":
    """The folder of the setting `kernels`. By default it lies beside the user's store."""
    if named is not None:
        return KernelFolder(Path(named), 0o755)  # A container may be built by one user for another.
    import platformdirs

    return KernelFolder(platformdirs.user_cache_path("autolayout-kernels", appauthor=False), 0o700)


class KernelFolder:
    """No method raises: a fault costs a warning, and the kernel is built as if there were none."""

    def __init__(self, path: Path, mode: int) -> None:
        self.path = path
        self._mode = mode
        self._files: dict[str, list[Path]] = {}  # By key, as last listed.
        self._writes = 0

    def find(self, key: str, repair: bool) -> tuple[Path, bytes] | None:
        """The intact file of a kernel, and its content. With `repair`, damaged ones are removed."""
        if key not in self._files:
            self._list()
        return next(self._intact(self._files.pop(key, ()), repair), None)

    def pickles(
        self, key: str, known: Collection[str], repair: bool
    ) -> Iterator[tuple[Path, bytes]]:
        """The intact files under a key whose names are not `known`, the last one used first."""
        return self._intact([x for x in self._by_use(key) if x.name not in known], repair)

    def put_pickle(self, key: str, data: bytes, most: int) -> Path | None:
        """Add a file to those under a key, of which there are then at `most` so many."""
        with suppress(OSError):
            self.remove(self._by_use(key)[most - 1 :])
        return self.put(key, data, "pickle")

    def _by_use(self, key: str) -> list[Path]:
        uses = {}
        for name in self._names():
            if name.startswith(key) and _FILE.fullmatch(name):
                with suppress(OSError):
                    uses[self.path / name] = last_use((self.path / name).stat())
        return sorted(uses, key=uses.__getitem__, reverse=True)

    def _intact(self, paths: Iterable[Path], repair: bool) -> Iterator[tuple[Path, bytes]]:
        for path in paths:
            data = None
            with suppress(OSError):
                if self._is_trusted(self.path) and self._is_trusted(path):
                    data = path.read_bytes()
            if data is not None and _is_named_for(path, data):
                yield path, data
            elif data is not None:
                what = "kernel" if path.suffix == ".so" else "graph"
                self.warn(f"held a damaged {what}, which is built again")
                with suppress(OSError):
                    self.remove([path] * repair)

    def put(self, key: str, data: bytes, suffix: str = "so") -> Path | None:
        """Keep a built kernel. Returns its file, unless it could not be written."""
        path = self.path / f"{key}-{checksum(data)}.{suffix}"
        draft = self.path / f".draft-{uuid.uuid4().hex}"
        try:
            self.path.mkdir(self._mode, parents=True, exist_ok=True)
            if not self._is_trusted(self.path):
                return None
            if self._writes % _WRITES_PER_TRIM == 0:
                self.remove(self.oldest_beyond(SIZE_LIMIT))
            self._writes += 1
            draft.touch(0o600)
            draft.write_bytes(data)
            draft.chmod(0o644)
            return draft.replace(path)
        except own(OSError) as error:
            self.warn(f"cannot be written ({error.strerror}), so each process builds new kernels")
            return None
        finally:
            with suppress(OSError):
                draft.unlink(missing_ok=True)

    def files(self) -> dict[Path, os.stat_result]:
        """Its kernels and abandoned drafts, and nothing else that may lie there."""
        found = {}
        for name in self._names():
            with suppress(OSError):
                status = (self.path / name).lstat()
                is_old = status.st_mtime < time.time() - _DRAFT_SECONDS
                if _FILE.fullmatch(name) or (_DRAFT.fullmatch(name) and is_old):
                    found[self.path / name] = status
        return found

    def damaged(self) -> list[Path]:
        def is_intact(path: Path) -> bool:
            with suppress(OSError):
                return _is_named_for(path, path.read_bytes())
            return False

        return [path for path in self.files() if not is_intact(path)]

    def oldest_beyond(self, nbytes: int) -> list[Path]:
        """The files that must go, those unused for longest, for the rest to fit `nbytes`."""
        files = self.files()
        paths = sorted(files, key=lambda path: last_use(files[path]), reverse=True)
        totals = itertools.accumulate(files[path].st_size for path in paths)
        return [path for path, total in zip(paths, totals, strict=True) if total > nbytes]

    def remove(self, paths: Iterable[Path]) -> None:
        """A process that has loaded one goes on using it. This raises if one cannot be removed."""
        for path in paths:
            path.unlink(missing_ok=True)

    def warn(self, text: str) -> None:
        warn_once(
            ("kernels", self.path, text[:20]), f"the kernel folder {printable(self.path)} {text}"
        )

    def _names(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(self.path)
        return []

    def _list(self) -> None:
        files: dict[str, list[Path]] = {}
        for match in filter(None, map(_FILE.fullmatch, sorted(self._names()))):
            files.setdefault(match[1], []).append(self.path / match[0])
        self._files = files

    def _is_trusted(self, path: Path) -> bool:
        status = path.stat()
        if status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022:
            return True
        what = "it" if path == self.path else "a file in it"
        self.warn(
            f"is not used, since others can write to {what}; use `chmod -R go-w`, or your own"
        )
        return False


def _is_named_for(path: Path, data: bytes) -> bool:
    return path.stem.endswith(f"-{checksum(data)}")


def last_use(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)
