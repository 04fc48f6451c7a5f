"""Running experiments: a chapter's profile and device, and sweeps over settings."""

from pbnn_core._cuda_graph import graphed
from pbnn_core.runs._profile import Run, start
from pbnn_core.runs._resumable import resumable
from pbnn_core.runs._sweep import sweep

__all__ = ["Run", "graphed", "resumable", "start", "sweep"]
