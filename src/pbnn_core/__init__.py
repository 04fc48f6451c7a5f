"""Partial Bayesian networks, discrete gradient estimators and score estimators for PyTorch.

Each name loads on first use, so that importing the package, as ``pbnn --help`` does, takes no time.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
