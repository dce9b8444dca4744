"""File locks, which keep two processes from writing to the same place. They work on any file system."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from tether.errors import TetherError

# NFS without its lock service, and some other network file systems, refuse flock with these errors.
# The filelock library recognises only ENOSYS.
_FLOCK_UNSUPPORTED = (errno.ENOLCK, errno.EOPNOTSUPP)


class Locked(TetherError):
    """Another process holds the lock."""


@contextlib.contextmanager
def held(file: Path, guarded: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Hold the lock `file`. `guarded` is the path that the lock protects, and is named in messages.

    The operating system releases the lock when its process dies. On a file system without flock, the lock is held for
    as long as a file exists. If a process on another machine dies with such a lock, the user has to remove that file.

    Raises:
        Locked: If another process still holds the lock after `wait_seconds`.
    """
    try:
        lock = _acquire(file, wait_seconds)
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


def _acquire(file: Path, wait_seconds: float) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(file)
    try:
        lock.acquire(timeout=wait_seconds)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        # The failed attempt has left `file` behind, which would count as a held lock. So this lock has another name.
        lock = filelock.SoftFileLock(f"{file}.held")
        lock.acquire(timeout=wait_seconds)
    return lock
