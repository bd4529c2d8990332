"""Where the store's files are."""

import hashlib
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from autolayout.support.interrupts import own, suppress

# A folder of our own, so that the cache folder may be one that holds other things too.
STORE_FOLDER = "autolayout-store"
SHARED_BUNDLE = "plans.json"

_NETWORK = (
    *("nfs", "cifs", "smb", "afs", "afp", "webdav", "lustre", "gpfs", "ceph", "beegfs", "panfs"),
    *("glusterfs", "wekafs", "ocfs", "gfs", "sshfs", "s3fs", "gcsfuse", "juicefs", "blobfuse"),
)


@dataclass(frozen=True)
class Folders:
    """The cache folder that the user names, and the places in use for it."""

    root: Path
    database: Path
    shared_bundle: Path | None  # Only where `root` is on a network file system.


def locate(cache_dir: str | None) -> Folders:
    """SQLite's locks are not safe across a network, so there the database stays on the node."""
    if cache_dir is None:
        import platformdirs

        cache_dir = platformdirs.user_cache_dir("autolayout", appauthor=False)
    root = Path(cache_dir)
    if not on_network(root):
        return Folders(root, root / STORE_FOLDER, None)
    name = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:16]
    return Folders(root, node_folder() / name, root / STORE_FOLDER / SHARED_BUNDLE)


def on_network(path: Path) -> bool:
    real = Path(os.path.realpath(path))
    if real.drive.startswith("\\\\"):
        return True
    try:
        mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    except own(OSError, psutil.Error):
        return False
    if not mounts:
        return False
    # Of two mounts at one point, such as autofs and what it mounted, the later is in effect.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    kind = mount.fstype.lower().removeprefix("fuse.")
    return kind.startswith(_NETWORK) or "remote" in mount.opts.split(",")


def node_folder() -> Path:
    """This user's private folder on this machine's own disk."""
    user = os.getuid() if hasattr(os, "getuid") else "user"
    for base in map(Path, (tempfile.gettempdir(), "/var/tmp", "/tmp")):
        with suppress(OSError):
            if base.is_dir() and not on_network(base):
                folder = base / f"autolayout-{user}"
                folder.mkdir(mode=0o700, exist_ok=True)
                status = folder.lstat()
                # Anyone can make a folder of this name in a shared temporary folder.
                ours = user == "user" or (status.st_uid == user and not status.st_mode & 0o077)
                if stat.S_ISDIR(status.st_mode) and ours:
                    return folder
    raise OSError("this machine has no private temporary folder")


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
