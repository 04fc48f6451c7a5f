"""What a report on a user's table needs. It loads scikit-learn, so other pages never import it."""

from pbnn_core.tabular import Problem, predictions, read_problem, write_csv, write_predictions

__all__ = ["Problem", "predictions", "read_problem", "write_csv", "write_predictions"]
