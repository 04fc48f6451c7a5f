"""Executing the runs of a sweep: in this process, in others on this machine, or on a cluster."""

import contextlib
import copy
import functools
import itertools
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import joblib
import torch

from pbnn_core import _checkpoint, _random
from pbnn_core.runs._fingerprint import package_hash

Rows = list[dict[str, Any]]
Outcome = tuple[Rows, float]  # with the seconds that they took
Tasks = Mapping[int, tuple[dict[str, Any], Path | None]]  # settings, and a folder for checkpoints
Outcomes = Iterator[tuple[int, Outcome | str]]
_CONNECT_TIMEOUT = 10  # seconds for a scheduler to answer
# torch's generator and default dtype belong to the process, so a Dask worker's threads take turns.
_ONE_AT_A_TIME = threading.Lock()


def outcomes(function: Any, tasks: Tasks, jobs: int, scheduler: str | None) -> Outcomes:
    """Each task's number and outcome, in order of finishing; or, as text, why it failed."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    work = functools.partial(_run, function, torch.get_default_dtype(), gpu)
    return _with_dask(work, tasks, scheduler) if scheduler else _with_joblib(work, tasks, jobs)


def _run(
    function: Any, dtype: torch.dtype, gpu: int | None, settings: Any, checkpoints: Path | None
) -> Outcome | str:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_default_dtype(dtype)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if gpu and gpu < torch.cuda.device_count():
            torch.cuda.set_device(gpu)
        seed = _random.derive(settings["seed"], "sweep")
        with _random.seeded(seed, device), _checkpoint.kept_in(checkpoints) as seconds:
            result = function(**_own_copy(settings))
        rows = [result] if isinstance(result, Mapping) else result
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise TypeError(f"the function must return a dict or a list of dicts, got {result!r}")
        if clashes := {name for row in rows for name in row} & settings.keys():
            raise ValueError(f"results must not be named like settings, got {sorted(clashes)}")
        return [{name: _to_numpy(v) for name, v in row.items()} for row in rows], seconds()
    except Exception:
        return traceback.format_exc()
    finally:
        torch.set_num_threads(threads)


def _own_copy(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings that refer to one another, as an optimiser does to its network, still do."""
    copied, memo = dict(settings), dict[int, Any]()
    for name, value in settings.items():
        with contextlib.suppress(TypeError, RuntimeError):  # an open file, say, is to be shared
            copied[name] = copy.deepcopy(value, trial := dict(memo))
            memo = trial
    return copied


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.ndim == 0 else value.detach().cpu().numpy()


def _with_joblib(work: Callable[..., Any], tasks: Tasks, jobs: int) -> Outcomes:
    """A worker that dies, or cannot send its result, breaks the whole pool and does not say which
    task it had. So the tasks that may have been running then go again, one at a time."""
    waiting, to_retry_alone, caller = dict(tasks), 0, os.getpid()

    def numbered(i: int, task: Any) -> Any:
        if os.getppid() == caller:
            _exit_with(caller)
        return i, work(*task)

    while waiting:
        batch = list(itertools.islice(waiting.items(), 1 if to_retry_alone else None))
        pool = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        try:
            for i, outcome in pool(joblib.delayed(numbered)(*item) for item in batch):
                del waiting[i]
                yield i, outcome
        except Exception as error:
            if not to_retry_alone:
                to_retry_alone = jobs
                continue
            del waiting[i := batch[0][0]]
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            yield i, f"its worker died, or could not be sent its work or return it ({cause})"
        to_retry_alone = max(to_retry_alone - 1, 0)


@functools.cache
def _exit_with(parent: int) -> None:
    """A worker whose caller was killed would compute on, beside the run that resumes its work."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("a scheduler needs Dask: pip install 'pbnn-core[dask]'") from None
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"no Dask scheduler answers at {address}: {error}") from None


def _with_dask(work: Callable[..., Any], tasks: Tasks, address: str) -> Outcomes:
    with connect(address) as client:
        from cloudpickle import dumps
        from distributed import as_completed

        if not client.nthreads():
            print(f"waiting for workers to join {address}", file=sys.stderr)
        # The function and its data travel once, as a task: Dask can redo that if a worker dies,
        # where scattered data would be lost. It warns that the task is large.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            packed = client.submit(bytes, dumps(work), pure=False)
            submit = functools.partial(client.submit, _on_worker, package_hash(), packed)
            futures = {submit(dumps(task), pure=False): i for i, task in tasks.items()}
        for future in as_completed(futures, loop=client.loop):
            try:
                yield futures[future], future.result()
            except Exception as error:
                yield futures[future], f"{type(error).__name__}: {error}"


def _on_worker(version: str, work: bytes, task: bytes) -> Any:
    with _ONE_AT_A_TIME:
        if package_hash() != version:
            raise RuntimeError("a worker has other pbnn_core code or another torch than the caller")
        return pickle.loads(work)(*pickle.loads(task))
