import functools
import gzip
import hashlib
import http.server
import io
import math
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import pbnn_core as pb
from pbnn_core.datasets import _loading, _locate, _readers

CATALOGUE = pb.datasets.catalogue()


def test_each_function_is_its_formula():
    x, a = 3.0, 9 / 15
    expected = [3, 0.9, 3 * math.sin(3) + 3, 6 * math.log(3), 6 * math.sin(a) + 6 * math.cos(a)]
    expected.append(0.9 * math.sin(3.45) + 0.15 + math.cos(3))
    found = [pb.datasets.toy_function(name)(torch.tensor(x)) for name in pb.datasets.TOY_NAMES]
    assert found == pytest.approx(expected, rel=1e-5)
    squared = pb.datasets.toy_function("f5", reading="notebook")(torch.tensor(x))
    assert squared == pytest.approx(6 * math.sin(a) ** 2 + 6 * math.cos(a))


def test_the_readings_differ_in_their_inputs():
    even, drawn = (pb.datasets.toy("f1", reading=r, seed=0)[0] for r in ("notebook", "printed"))
    assert even[:, 0].diff().std() < 1e-5 < drawn[:, 0].diff().std() and drawn.abs().max() <= 15


@pytest.mark.parametrize("name", CATALOGUE.index[CATALOGUE["bundled"].astype(bool)])
def test_a_bundled_set_has_its_rows(name):
    x, y = pb.datasets.load(name)
    assert len(x) == len(y) == CATALOGUE.loc[name, "rows"]
    assert np.isfinite(x).all() and np.isnan(y).sum() == (59 if name == "co2" else 0)


def test_the_standard_splits_follow_the_benchmarks_recipe():
    state = np.random.RandomState(1)
    for train, test in pb.datasets.standard_splits(308, 3):
        assert [*train, *test] == list(state.choice(308, 308, replace=False)) and len(test) == 31


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The only data set in the catalogue, on a server of our own."""
    folder, content = tmp_path / "server", gzip.compress(b"a,b\n1,2\n")
    folder.mkdir()
    (folder / "t.csv.gz").write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        file = {
            "name": "t.csv.gz",
            "url": f"http://127.0.0.1:{server.server_port}/t.csv.gz",
            "hash": "sha256:" + hashlib.sha256(content).hexdigest(),
            "unpacked": "md5:" + hashlib.md5(b"a,b\n1,2\n").hexdigest(),
        }
        monkeypatch.setattr(
            _loading, "_entries", lambda: {"t": {"reader": "table", "files": [file]}}
        )
        monkeypatch.setenv("PBNN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("PBNN_DATA", raising=False)
        yield folder / "t.csv.gz"
        server.shutdown()


def test_a_download_is_kept(served):
    assert pb.datasets.load("t")[1].tolist() == [2]
    served.unlink()
    assert pb.datasets.load("t")[1].tolist() == [2]


@pytest.mark.filterwarnings("error")
def test_a_local_copy_comes_first_and_warns_if_it_differs(served, tmp_path, monkeypatch):
    monkeypatch.setenv("PBNN_DATA", str(tmp_path))
    (tmp_path / served.name).write_bytes(gzip.compress(b"a,b\n1,2\n", 1, mtime=1))
    assert pb.datasets.load("t")[1].tolist() == [2]
    (tmp_path / served.name).write_bytes(gzip.compress(b"a,b\n1,3\n"))
    with pytest.warns(UserWarning, match="differs from the published file"):
        assert pb.datasets.load("t")[1].tolist() == [3]


def test_a_damaged_bundled_file_is_noticed():
    with pytest.raises(OSError, match="damaged"):
        _locate.locate({"name": "yacht.csv", "hash": "sha256:0"})


def test_the_image_formats(tmp_path):
    (tmp_path / "x").write_bytes(
        gzip.compress(bytes([0, 0, 8, 3, *[0, 0, 0, 1] * 2, 0, 0, 0, 2, 7, 9]))
    )
    (tmp_path / "y").write_bytes(gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 1, 4])))
    ((x, y),) = _readers.idx([tmp_path / "x", tmp_path / "y"])
    assert (x.tolist(), y.tolist()) == ([[[7, 9]]], [4])

    with tarfile.open(tmp_path / "cifar", "w:gz") as archive:
        for name, label in (("test.bin", 5), ("train.bin", 6)):
            (tmp_path / name).write_bytes(bytes([0, label] + [1] * 1024 + [2] * 2048))
            archive.add(tmp_path / name, f"folder/{name}")
    train, test = _readers.cifar([tmp_path / "cifar"], label_bytes=2)
    assert (train[1][0], test[1][0], train[0][0, :, 0, 0].tolist()) == (6, 5, [1, 2, 2])

    blank = io.BytesIO()
    Image.new("1", (2, 2), 1).save(blank, "png")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        for name in ("a/1/x.png", "a/1/y.png", "a/2/x.png"):
            archive.writestr(name, blank.getvalue())
    ((x, y),) = _readers.omniglot([tmp_path / "zip"])
    assert y.tolist() == [0, 0, 1] and not x.any()


def test_the_census_files_agree_on_their_labels(tmp_path):
    (tmp_path / "a").write_text("39, ?, <=50K\n")
    (tmp_path / "b").write_text("|a comment\n25, Private, <=50K.\n")
    (x, first), (_, second) = _readers.adult([tmp_path / "a", tmp_path / "b"])
    assert first.tolist() == second.tolist() == ["<=50K"] and x["column_2"].isna().all()


def test_the_rated_sentences_keep_their_corpus_and_their_quotes(tmp_path):
    with tarfile.open(tmp_path / "all", "w:gz") as archive:
        (tmp_path / "one").write_bytes(b'1\t-0.5\t"Dull\r\n2\t3\tNA\r\n')
        for name in (
            "movieReviewSnippets",
            "amazonReviewSnippets",
            "nytEditorialSnippets",
            "tweets",
        ):
            archive.add(tmp_path / "one", f"hutto_ICWSM_2014/{name}_GroundTruth.txt")
    ((x, y),) = _readers.vader([tmp_path / "all"])
    assert x.iloc[-2:].to_numpy().tolist() == [["tweets", '"Dull'], ["tweets", "NA"]]
    assert y.tolist() == [-0.5, 3] * 4
