import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd

import pbnn_core as pb
from tools import explorable, store
from tools.options import ROOT


def test_the_stored_fits_are_up_to_date():
    assert explorable.is_current(ROOT), "run `make explorable`"


def test_other_settings_or_another_package_make_them_stale(monkeypatch):
    monkeypatch.setattr(explorable, "_network", lambda: pb.mlp(1, 10, 1))  # for speed
    key = store.key(explorable.fits, explorable.RUNS, explorable.quick_digest())
    monkeypatch.setattr(store, "read", lambda path: ({"key": key}, []))
    assert explorable.is_current(ROOT)
    with monkeypatch.context() as patch:
        patch.setattr(explorable, "SETTINGS", replace(explorable.SETTINGS, noise_std=0.4))
        assert not explorable.is_current(ROOT)
    with monkeypatch.context() as patch:
        patch.setitem(pb.datasets._toy._FUNCTIONS, "f6", lambda x: x)
        assert not explorable.is_current(ROOT)
    monkeypatch.setattr(pb.GaussianPrior, "log_prob", lambda self, w: -w.square())
    assert not explorable.is_current(ROOT)


def test_the_page_gets_the_stored_fits(tmp_path):
    shutil.copytree(ROOT / explorable.RECORD.parent, tmp_path / explorable.RECORD.parent)
    (tmp_path / explorable.SCRIPT).parent.mkdir()
    explorable.write_script(tmp_path)
    text = (tmp_path / explorable.SCRIPT).read_text(encoding="utf-8")
    functions = json.loads(text.partition(" = ")[2].rstrip(";\n"))["functions"]
    bands = np.load(ROOT / explorable.RECORD.with_suffix(".npz"))["band"]
    for row in pd.read_csv(ROOT / explorable.RECORD.with_suffix(".csv")).itertuples():
        fit = functions[row.function]["fits"][row.model]
        assert np.allclose(fit["band"], bands[row.band], atol=0.0051)
        assert abs(fit["distance"] - row.distance) < 0.0051
