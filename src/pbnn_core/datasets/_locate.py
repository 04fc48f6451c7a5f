"""Finding a data file: in the package, in a folder of ``PBNN_DATA``, in the cache, or online."""

import gzip
import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
#: Inside the package when installed from a wheel; at the top of the repository otherwise.
BUNDLE = _HERE / "_data" if (_HERE / "_data").is_dir() else _HERE.parents[2] / "data"


def locate(file: dict[str, Any]) -> Path:
    name = file["name"]
    if "url" not in file:
        if not _is_published(BUNDLE / name, file):
            raise OSError(f"{BUNDLE / name} is damaged: its checksum is wrong; reinstall")
        return BUNDLE / name
    for folder in filter(None, os.environ.get("PBNN_DATA", "").split(os.pathsep)):
        if (path := Path(folder, name).expanduser()).is_file():
            if not _is_published(path, file):
                note = "results on it cannot be compared with published ones"
                warnings.warn(f"{path} differs from the published file, so {note}", stacklevel=4)
            return path
    from pbnn_core.datasets._download import download  # its libraries are slow to import

    return download(file)


def _is_published(path: Path, file: dict[str, Any]) -> bool:
    def has(expected: str, content: bytes) -> bool:
        algorithm, digest = expected.split(":")
        return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest() == digest

    if "hash" not in file or has(file["hash"], path.read_bytes()):
        return True
    return "unpacked" in file and has(file["unpacked"], gzip.decompress(path.read_bytes()))
