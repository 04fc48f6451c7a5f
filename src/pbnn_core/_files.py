"""Writing a file so that readers see the old content or the new, never a part."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    """A symbolic link, a pipe or a device is written to, and never replaced."""
    content = content.encode() if isinstance(content, str) else content
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:  # it would name the temporary file or, for a full disk, none
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_writable(folder: str | os.PathLike[str]) -> None:
    """Fail before long work whose result belongs in ``folder``, and not after it."""
    probe = Path(folder, f".{uuid.uuid4().hex}.partial")
    try:
        write_atomically(probe, b"x")
    except OSError as error:
        cause = str(error.strerror).rpartition(": ")[2]
        raise OSError(error.errno, f"cannot write in {folder}: {cause}") from None
    probe.unlink()
