"""Models for a user's table: the scikit-learn front end, and the files that go in and come out.

The public names are exported by :mod:`pbnn_core` and :mod:`pbnn_core.report`.
"""

from pbnn_core.tabular._estimators import PBNNClassifier as PBNNClassifier
from pbnn_core.tabular._estimators import PBNNRegressor as PBNNRegressor
from pbnn_core.tabular._estimators import load as load
from pbnn_core.tabular._files import Problem as Problem
from pbnn_core.tabular._files import predictions as predictions
from pbnn_core.tabular._files import read_problem as read_problem
from pbnn_core.tabular._files import write_csv as write_csv
from pbnn_core.tabular._files import write_predictions as write_predictions
