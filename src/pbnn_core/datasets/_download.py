"""Fetching a data file into the cache."""

import os
import time
import warnings
from pathlib import Path
from typing import Any

import requests
from tqdm import TqdmWarning, tqdm

with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # of widgets that we never use
    import pooch

#: Seconds to wait before each round of the addresses, and for a silent connection.
PAUSES, TIMEOUT = (0, 1, 3, 9), 30
_CAUSES: dict[type, str] = {
    ValueError: "its checksum is not the catalogue's",
    requests.exceptions.ChunkedEncodingError: "the download was cut off",
    requests.ConnectionError: f"the connection failed, or gave no answer for {TIMEOUT} s",
    requests.ReadTimeout: f"no answer for {TIMEOUT} s",
}


def download(file: dict[str, Any]) -> Path:
    """pooch writes to a temporary file, which it checks and renames, so threads may overlap."""
    cache = os.environ.get("PBNN_CACHE") or pooch.os_cache("pbnn_core")
    path = Path(cache, file["name"]).expanduser()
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
