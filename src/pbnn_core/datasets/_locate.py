"""Finding a data file: in the package, in a folder of ``PBNN_DATA``, in the cache, or online."""

import gzip
import hashlib
import os
import time
import warnings
from pathlib import Path
from typing import Any

import pooch
import requests
from tqdm import tqdm

_HERE = Path(__file__).resolve().parent
#: Inside the package when installed from a wheel; at the top of the repository otherwise.
BUNDLE = _HERE / "_data" if (_HERE / "_data").is_dir() else _HERE.parents[2] / "data"
#: Seconds to wait before each round of the addresses, and for a silent connection.
PAUSES, TIMEOUT = (0, 1, 3, 9), 30
_CAUSES: dict[type, str] = {
    ValueError: "its checksum is not the catalogue's",
    requests.exceptions.ChunkedEncodingError: "the download was cut off",
    requests.ConnectionError: f"the connection failed, or gave no answer for {TIMEOUT} s",
    requests.ReadTimeout: f"no answer for {TIMEOUT} s",
}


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
    cache = os.environ.get("PBNN_CACHE") or pooch.os_cache("pbnn_core")
    return _download(file, Path(cache, name).expanduser())


def _is_published(path: Path, file: dict[str, Any]) -> bool:
    def has(expected: str, content: bytes) -> bool:
        algorithm, digest = expected.split(":")
        return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest() == digest

    if "hash" not in file or has(file["hash"], path.read_bytes()):
        return True
    return "unpacked" in file and has(file["unpacked"], gzip.decompress(path.read_bytes()))


def _download(file: dict[str, Any], path: Path) -> Path:
    """pooch writes to a temporary file, which it checks and renames, so threads may overlap."""
    remaining, causes, checksum = [file["url"], *file.get("mirrors", [])], {}, file.get("hash")

    def inspect(response: requests.Response, **_: Any) -> None:
        response.raw.enforce_content_length = True  # as it is by default from urllib3 2
        status, headers = response.status_code, response.headers
        cause = "" if status == 200 or response.is_redirect else f"HTTP {status} {response.reason}"
        if status == 200 and not checksum:
            if headers.get("Content-Type", "").startswith("text/html"):
                cause = "it sent a web page instead"
            elif "Content-Length" not in headers and not response.raw.chunked:
                cause = "it gave no length, so a cut would go unnoticed"
        if cause:
            if status < 500 and status not in (408, 429):  # asking again would not help
                remaining.remove(url)
            response.close()
            raise requests.HTTPError(cause)

    for pause in PAUSES:
        time.sleep(pause if remaining else 0)
        for url in remaining.copy():
            bar = tqdm(desc=path.name, total=1, unit="B", unit_scale=True, delay=2, leave=False)
            fetch = pooch.HTTPDownloader(bar, 2**14, timeout=TIMEOUT, hooks={"response": inspect})
            try:
                with bar:
                    return Path(pooch.retrieve(url, checksum, path.name, path.parent, None, fetch))
            except (requests.RequestException, ValueError) as error:
                causes[url] = _CAUSES.get(type(error), error)
            except OSError as error:
                advice = "Name a folder that is writable and has room in PBNN_CACHE."
                raise OSError(f"could not keep {file['name']} ({error}). {advice}") from error
    tried = "; ".join(f"{url} ({cause})" for url, cause in causes.items())
    raise OSError(
        f"could not get {file['name']} from {tried}. Download {file['url']} and put it in "
        f"{path.parent} as {path.name}, or name a folder that holds it in PBNN_DATA, or try again "
        "later."
    )
