"""Keeps two processes from writing one thing, on any file system."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from tether.errors import TetherError

# How NFS without its lock service, and some other network file systems, refuse flock. filelock knows only ENOSYS.
_NO_FLOCK = (errno.ENOLCK, errno.EOPNOTSUPP)


class Locked(TetherError):
    """Another process holds the lock."""


@contextlib.contextmanager
def held(file: Path, guarded: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Holds the lock `file`, for writing to `guarded`.

    The system drops the lock when its process dies. Without flock, the lock is the file's existence, and one that
    was left by a process that died on another machine has to be removed.
    """
    try:
        lock = _acquired(file, wait_seconds)
    except filelock.Timeout as error:
        raise Locked(
            f"another process is writing {guarded}. Wait for it to end, or stop it. "
            f"If there is none, remove {error.lock_file}."
        ) from None
    except OSError as error:
        raise TetherError(f"cannot write to {guarded}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def _acquired(file: Path, wait_seconds: float) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(file)
    try:
        lock.acquire(timeout=wait_seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # The attempt has left its file behind, which would count as a lock that is held.
        lock = filelock.SoftFileLock(f"{file}.held")
        lock.acquire(timeout=wait_seconds)
    return lock
