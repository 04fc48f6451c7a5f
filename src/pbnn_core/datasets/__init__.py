"""The paper's toy problems, and real data with its sources and licences."""

from pbnn_core.datasets._densities import ToyDensity, toy_density
from pbnn_core.datasets._loading import catalogue, load, standard_splits
from pbnn_core.datasets._locate import BUNDLE as BUNDLE
from pbnn_core.datasets._tables import read_table
from pbnn_core.datasets._toy import TOY_NAMES, TOY_SETTINGS, ToySettings, toy, toy_function

__all__ = [
    "TOY_NAMES",
    "TOY_SETTINGS",
    "ToyDensity",
    "ToySettings",
    "catalogue",
    "load",
    "read_table",
    "standard_splits",
    "toy",
    "toy_density",
    "toy_function",
]
