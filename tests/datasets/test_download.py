"""Downloads from a server of our own, which misbehaves as it is told."""

import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import pbnn_core as pb
from pbnn_core.datasets import _download, _loading

CONTENT = b"a,b\n1,2\n3,4\n"
PART = CONTENT[:8]  # a valid table too
HASH = "sha256:" + hashlib.sha256(CONTENT).hexdigest()


def answer(status, body, *headers):
    return (
        "\r\n".join([f"HTTP/1.1 {status}", "Connection: close", *headers, "", ""]).encode() + body
    )


LENGTH, CHUNKED = f"Content-Length: {len(CONTENT)}", "Transfer-Encoding: chunked"
ANSWERS = {
    "whole": answer("200 OK", CONTENT, LENGTH),
    "chunks": answer("200 OK", b"c\r\n" + CONTENT + b"\r\n0\r\n\r\n", CHUNKED),
    "moved": answer("302 Found", b"", "Location: /whole", "Content-Type: text/html"),
    "dropped": b"",
    "cut": answer("200 OK", PART, LENGTH),
    "cut_chunks": answer("200 OK", b"8\r\n" + PART + b"\r\n", CHUNKED),
    "cut_unmeasured": answer("200 OK", PART),
    "stalled_at_once": b"",
    "stalled_midway": answer("200 OK", PART, LENGTH),
    "page": answer("200 OK", b"<p>Log in</p>", "Content-Length: 13", "Content-Type: text/html"),
    "202": answer("202 Accepted", b"", "Content-Length: 0"),
    "403": answer("403 Forbidden", b""),
    "404": answer("404 Not Found", b""),
    "429": answer("429 Too Many Requests", b""),
    "503": answer("503 Service Unavailable", b""),
}


class Handler(http.server.BaseHTTPRequestHandler):
    """The path ``/cut,whole`` gets those answers in turn, and then the last for ever."""

    def do_GET(self):
        script = self.path[1:].split(",")
        fault = script[min(self.server.asked.count(self.path[1:]), len(script) - 1)]
        self.server.asked.append(self.path[1:])
        self.server.together.wait()
        self.wfile.write(ANSWERS[fault])
        if fault.startswith("stalled"):
            self.rfile.read()  # until the client hangs up


@pytest.fixture
def server(tmp_path, monkeypatch):
    entries = {}

    def offer(*scripts, name="t", checksum=None):
        url, *mirrors = (f"http://127.0.0.1:{server.server_port}/{script}" for script in scripts)
        file = {"name": f"sets/{name}.csv", "url": url, "mirrors": mirrors}
        entries[name] = {"reader": "table", "files": [file | {"hash": checksum}]}
        if any("stalled" in script for script in scripts):
            monkeypatch.setattr(_download, "TIMEOUT", 0.1)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.offer, server.asked, server.pauses = offer, [], []
        server.together = threading.Barrier(1)
        monkeypatch.setattr(_loading, "_entries", lambda: entries)
        monkeypatch.setattr(_download, "time", SimpleNamespace(sleep=server.pauses.append))
        monkeypatch.setenv("PBNN_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("PBNN_DATA", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def targets(name="t"):
    return pb.datasets.load(name)[1].tolist()


@pytest.mark.parametrize("script", ["dropped,cut,503,whole", "429,cut_chunks,chunks", "503,moved"])
def test_passing_faults_are_outlasted_with_growing_pauses(server, script):
    server.offer(script)
    assert targets() == [2, 4]
    assert server.pauses == [0, 1, 3, 9][: len(script.split(","))]


@pytest.mark.parametrize("fault", ["403", "503", "dropped", "cut", "cut_unmeasured", "page"])
def test_the_next_address_is_tried_before_the_first_again(server, fault):
    server.offer(fault, "whole", checksum=HASH)
    assert targets() == [2, 4] and server.asked == [fault, "whole"]


@pytest.mark.parametrize(
    ("fault", "cause", "tries"),
    [
        ("dropped", "the connection failed", 4),
        ("cut", "cut off", 4),
        ("cut_chunks", "cut off", 4),
        ("503", "HTTP 503", 4),
        ("cut_unmeasured", "no length", 1),
        ("page", "web page", 1),
        ("202", "HTTP 202", 1),
        ("403", "HTTP 403", 1),
        ("404", "HTTP 404", 1),
    ],
)
def test_nothing_doubtful_is_kept_of_a_file_with_no_hash(server, tmp_path, fault, cause, tries):
    server.offer(fault)
    with pytest.raises(OSError, match=cause):
        targets()
    assert len(server.asked) == tries and not list(tmp_path.glob("sets/*"))
    assert any(server.pauses) == (tries > 1)


@pytest.mark.parametrize("fault", ["stalled_at_once", "stalled_midway"])
def test_a_stalled_connection_is_given_up(server, tmp_path, fault):
    server.offer(fault)
    with pytest.raises(OSError, match="no answer for"):
        targets()
    assert server.pauses == [0, 1, 3, 9] and not list(tmp_path.glob("sets/*"))


def test_the_error_names_the_file_each_address_its_cause_and_the_remedy(server, tmp_path):
    server.offer("404", "cut_unmeasured", checksum=HASH)
    with pytest.raises(OSError) as caught:
        targets()
    host = f"http://127.0.0.1:{server.server_port}"
    assert str(caught.value) == (
        f"could not get sets/t.csv from {host}/404 (HTTP 404 Not Found); {host}/cut_unmeasured "
        f"(its checksum is not the catalogue's). Download {host}/404 and put it in "
        f"{tmp_path / 'sets'} as t.csv, or name a folder that holds it in PBNN_DATA, or try again "
        "later."
    )
    (tmp_path / "sets" / "t.csv").write_bytes(CONTENT)
    assert targets() == [2, 4]


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_server(server, tmp_path):
    server.offer("whole")
    (tmp_path / "sets").write_text("a file, where a folder should be")
    with pytest.raises(OSError, match="could not keep sets/t.csv .* PBNN_CACHE"):
        targets()


def test_threads_download_side_by_side_even_the_same_file(server, tmp_path):
    names = ["a", "b", "c", "c"]
    for name in names:
        server.offer("whole", name=name)
    server.together = threading.Barrier(len(names), timeout=60)
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(targets, names)) == [[2, 4]] * len(names)
    assert sorted(path.name for path in tmp_path.glob("sets/*")) == ["a.csv", "b.csv", "c.csv"]


def test_every_mirror_is_checked_against_a_hash():
    files = [file for entry in _loading._entries().values() for file in entry["files"]]
    mirrored = [file for file in files if "mirrors" in file]
    assert mirrored and all("hash" in file for file in mirrored)
