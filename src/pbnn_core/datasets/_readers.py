"""The formats of the catalogue's files. Each reader gives ``(X, y)`` for each part of a set."""

import gzip
import tarfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Parts = list[tuple[Any, Any]]


def table(paths: list[Path], target: int = -1, columns: int | None = None, **layout: Any) -> Parts:
    """With ``header=False`` the columns are numbered; ``sep`` is that of pandas."""
    has_header = layout.pop("header", True)
    layout |= {"na_values": "?", "skipinitialspace": True, "comment": "|"}
    frame = pd.read_csv(paths[0], header=0 if has_header else None, **layout).iloc[:, :columns]
    frame = frame if has_header else frame.rename(columns=lambda i: f"column_{i + 1}")
    return [(frame, frame.pop(frame.columns[target]))]


def adult(paths: list[Path]) -> Parts:
    parts = [table([path], header=False)[0] for path in paths]
    return [(x, y.str.rstrip(".")) for x, y in parts]  # the test file ends its labels with a dot


def stocks(paths: list[Path]) -> Parts:
    names = paths[0].read_text().partition("\n")[0].strip().split(",")
    return [(pd.DataFrame(np.loadtxt(paths[0], skiprows=1), columns=names), None)]


def jester(paths: list[Path]) -> Parts:
    ratings = np.load(paths[0])
    return [(ratings[:, :32], ratings[:, 32:])]


def vader(paths: list[Path]) -> Parts:
    """Each line of a corpus holds a number, the mean rating and the text, parted by tabs."""
    corpora = {
        "films": "movieReviewSnippets",
        "products": "amazonReviewSnippets",
        "editorials": "nytEditorialSnippets",
        "tweets": "tweets",
    }
    rows = []
    with tarfile.open(paths[0]) as archive:
        for corpus, name in corpora.items():
            file = archive.extractfile(f"hutto_ICWSM_2014/{name}_GroundTruth.txt")
            for line in file or ():
                _, rating, text = line.decode().rstrip().split("\t", 2)
                rows.append((corpus, text, float(rating)))
    frame = pd.DataFrame(rows, columns=["corpus", "text", "rating"])
    return [(frame, frame.pop("rating"))]


def npz(paths: list[Path]) -> Parts:
    with np.load(paths[0]) as arrays:
        return [(arrays["images"], arrays["labels"].astype(np.int64))]


def idx(paths: list[Path]) -> Parts:
    def read(path: Path) -> np.ndarray:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)

    pairs = zip(paths[::2], paths[1::2], strict=True)
    return [(read(images), read(labels).astype(np.int64)) for images, labels in pairs]


def omniglot(paths: list[Path]) -> Parts:
    from PIL import Image

    parts: Parts = []
    classes: dict[str, int] = {}
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".png"))
            images = [np.asarray(Image.open(archive.open(name)).convert("L")) for name in names]
        labels = [classes.setdefault(name.rpartition("/")[0], len(classes)) for name in names]
        parts.append((255 - np.stack(images), np.array(labels)))  # bright ink, as in MNIST
    return parts


def cifar(paths: list[Path], label_bytes: int) -> Parts:
    content = {}
    with tarfile.open(paths[0]) as archive:
        for member in archive:
            if member.name.endswith(".bin") and (file := archive.extractfile(member)):
                content[Path(member.name).name] = file.read()
    parts = []
    for is_test in (False, True):
        joined = b"".join(content[n] for n in sorted(content) if n.startswith("test") == is_test)
        records = np.frombuffer(joined, np.uint8).reshape(-1, label_bytes + 3072)
        images = records[:, label_bytes:].reshape(-1, 3, 32, 32)
        parts.append((images, records[:, label_bytes - 1].astype(np.int64)))
    return parts
