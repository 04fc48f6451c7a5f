"""A reader downloads a chapter and the wheel, and runs them far from any checkout."""

import os
import re
import subprocess
import urllib.request
import venv
from importlib import metadata
from urllib.parse import urljoin

import nbformat
import pytest
from bs4 import BeautifulSoup
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.site
RUN = """
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], 4)
nbclient.execute(notebook, kernel_name="python3")
nbformat.write(notebook, sys.argv[1])
"""


def download(page, folder):
    with urllib.request.urlopen(page) as response:
        link = BeautifulSoup(response, "html.parser").select_one("article a[download][href^='..']")
    path = folder / link["href"].rpartition("/")[2]
    urllib.request.urlretrieve(urljoin(page, link["href"]), path)
    return path


def needed(requirements):
    """The installed distributions that these need, however indirectly."""
    found, waiting = {}, list(requirements)
    while waiting:
        requirement = Requirement(waiting.pop())
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate()):
            found[name] = metadata.distribution(name)
            waiting += found[name].requires or []
    return found.values()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment with a kernel and the package's declared dependencies, and nothing else.

    They are linked from this one, to spare a second torch.
    """
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for each in needed([*metadata.requires("pbnn-core"), "pip", "ipykernel", "nbclient"]):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(each.locate_file(top))
    return folder / "bin" / "python"


@pytest.mark.parametrize(
    "chapter", ["partial_bayes/01_points_to_posteriors", "discrete/09_three_ways"]
)
def test_a_downloaded_chapter_installs_the_wheel_and_shows_figures(home, python, tmp_path, chapter):
    download(f"{home}book/run.html", tmp_path)
    path = download(f"{home}book/{chapter}.html", tmp_path)
    environment = {k: v for k, v in os.environ.items() if not re.match("PBNN|PYTHON|JUPYTER", k)}
    environment |= {"PIP_NO_INDEX": "1", "JUPYTER_DATA_DIR": str(tmp_path)}
    subprocess.run([python, "-c", RUN, path], cwd=tmp_path, env=environment, check=True)
    assert list(python.parents[1].glob("lib/*/site-packages/pbnn_core/datasets/_data"))
    cells = nbformat.read(path, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    captions = sum(cell.source.count("**Figure ") for cell in cells)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == captions > 0
    assert "profile quick" in outputs[-1].text
