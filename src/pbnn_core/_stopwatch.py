"""Computing time."""

import time

import torch


class Stopwatch:
    """Calling it gives the processor's seconds since it was made, which other programs do not
    inflate. A GPU's work is not among those, so once one is in use it gives the clock's."""

    def __init__(self) -> None:
        self._processor, self._clock = time.process_time(), time.monotonic()

    def __call__(self) -> float:
        if torch.cuda.is_initialized():
            return time.monotonic() - self._clock
        return time.process_time() - self._processor


this_process = Stopwatch()
other_processes: list[float] = []  # the seconds that they spent on this one's results
reused: list[str] = []  # a line for each experiment that was computed earlier, wholly or in part
