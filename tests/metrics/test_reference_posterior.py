"""The exact posteriors that ship with the package, and scores against them."""

import dataclasses

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core.metrics import ReferencePosterior
from tools.options import ROOT

STORED = ROOT / "book/results/06_the_laplace_posterior/references"


def test_the_bundled_file_is_the_chapters():
    bundled = (pb.datasets.BUNDLE / "reference_posteriors.npz").read_bytes()
    assert bundled == STORED.with_suffix(".npz").read_bytes(), "copy the chapter's to data/"


def test_each_name_loads_its_own_problem_and_all_have_mixed():
    runs = pd.read_csv(STORED.with_suffix(".csv"))
    assert len(runs) == 15
    for function, seed in zip(runs["function"], runs["seed"], strict=True):
        reference = ReferencePosterior.load(function, seed)
        x, y = pb.datasets.toy(function, reading="notebook", seed=seed)
        kept = ((x < 3) | (x > 9)).flatten()
        assert_close((reference.x, reference.y), (x[kept] / 15, y[kept]))
        assert reference.r_hat.max() < 1.05 and (reference.quantiles.diff(dim=0) >= 0).all()
        assert reference.score(reference.quantiles)["among"]["coverage"] > 0.7


def test_the_regions_divide_the_inputs():
    reference = ReferencePosterior.load("f2")
    regions, x = reference.regions, 15 * reference.inputs[:, 0]
    assert (sum(mask.int() for mask in regions.values()) == 1).all()
    assert torch.equal(regions["outside"], x.abs() > 15)
    assert torch.equal(regions["gap"], (x > 2.7) & (x < 9.6))  # the nearest rows that are kept


@pytest.mark.parametrize(
    "arrange", [torch.clone, lambda f: f[..., 0].numpy(), lambda f: f.view(40, 50, -1, 1)]
)
def test_the_scores_of_a_gaussian_against_a_gaussian(arrange):
    z = torch.special.ndtri((torch.arange(2000) + 0.5) / 2000).view(-1, 1, 1)
    loaded = ReferencePosterior.load("f3")
    reference = dataclasses.replace(loaded, quantiles=loaded.truth + z)
    shift = torch.where(reference.regions["gap"], 12.0, 3.0)[:, None]
    scores = reference.score(arrange(loaded.truth + shift + 5 * z))
    assert scores["among"] == pytest.approx({"distance": 5, "std": 5, "coverage": 1}, abs=0.01)
    assert scores["gap"] == pytest.approx({"distance": 160**0.5, "std": 5, "coverage": 0}, abs=0.01)


@pytest.mark.parametrize(
    ("draws", "cause"),
    [
        (torch.zeros(120, 7), r"shape \[\.\.\., 120, 1\]"),
        (torch.zeros(0, 120), "shape"),
        (torch.full((3, 120), torch.nan), "finite"),
    ],
)
def test_bad_draws_are_refused(draws, cause):
    with pytest.raises(ValueError, match=cause):
        ReferencePosterior.load("f3").score(draws)


@pytest.mark.parametrize(("function", "seed", "cause"), [("f6", 0, "function"), ("f3", 5, "seed")])
def test_a_problem_that_is_not_stored_is_refused(function, seed, cause):
    with pytest.raises(ValueError, match=cause):
        ReferencePosterior.load(function, seed)
