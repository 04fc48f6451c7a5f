"""The wheel's metadata and its notice cover every bundled file."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_bundled_data_set_is_credited_under_its_licence():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    catalogue = tomllib.loads((ROOT / "data/catalogue.toml").read_text("utf-8"))
    notice = (ROOT / "data/NOTICE").read_text("utf-8")
    assert "data/NOTICE" in project["license-files"]
    for entry in catalogue.values():
        for file in entry["files"]:
            if (ROOT / "data" / file["name"]).exists():
                (line,) = (line for line in notice.splitlines() if file["name"] in line)
                assert entry["credit"] in line and entry["licence"] in notice
                spdx = entry["licence"].replace(" ", "-")
                assert spdx in project["license"].split() or spdx == "public-domain"
