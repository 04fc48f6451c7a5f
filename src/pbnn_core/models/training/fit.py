"""The one training loop. ``plan.py`` chooses its kind of step; ``step.py`` has :eq:`update`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _progress
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models.batches import for_model
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.training.plan import Request
from pbnn_core.models.training.run import Run
from pbnn_core.models.training.step import Objective


@dataclass(frozen=True)
class History:
    """What :func:`fit` returns. Every curve is ``[steps, members]``, in nats, on the CPU.

    Example:
        >>> import pbnn_core as pb
        >>> x, model = torch.zeros(5, 1), pb.PartialBayes(pb.mlp(1, 4, 1), members=2)
        >>> history = fit(model, x, x, steps=3)
        >>> history.loss.shape, fit(model, x, x, steps=4, state=history.state).state["step"]
        (torch.Size([3, 2]), 7)
    """

    #: Each term of the objective, by name.
    terms: dict[str, Tensor]
    #: Pass this as ``state=`` to go on where the run stopped. ``torch.save`` can store it.
    state: dict[str, Any] = field(repr=False)

    @property
    def nll(self) -> Tensor:
        """The expected negative log-likelihood of the whole data set."""
        return self.terms["nll"]

    @property
    def kl(self) -> Tensor:
        """The KL from the posterior to the prior."""
        return self.terms["kl"]

    @property
    def loss(self) -> Tensor:
        """The sum of all terms."""
        return torch.stack(list(self.terms.values())).sum(0)


def fit(
    model: PartialBayes,
    x: Inputs,
    y: Any = None,
    *,
    steps: int | None = None,
    lr: float | None = None,
    samples: int = 1,
    batch_size: int | None = None,
    weights: Any = None,
    groups: Any = None,
    per_member: bool = False,
    stop_early: bool | None = None,
    schedule: str | Callable[[int], float] | None = None,
    objective: Objective | None = None,
    callback: Callable[[int, PartialBayes], Any] | None = None,
    callback_every: int | Iterable[int] = 100,
    condition: bool = True,
    state: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> History:
    """Train all members of ``model`` at once, in place, and infer what was left unsaid.

    A small problem is sampled. In a larger one each member holds out some rows, which stop its
    training and set its noise, and then gets a Laplace posterior. :ref:`default-call` has the
    rules, and :meth:`PartialBayes.summary` says what was chosen. The history of either method has
    ``"prior"`` in place of ``"kl"``.

    With ``inference="mean_field"`` or a family of your own, nothing is inferred: Adam follows
    :eq:`update` on all rows. So it does for ``"laplace"`` and ``"mcmc"`` if the prior and the noise
    are both given, up to the mode, before it calls :meth:`PartialBayes.condition`.

    On a GPU, a run of 200 steps or more is replayed as a CUDA graph, and checked as
    :func:`~pbnn_core.runs.graphed` describes. On a CPU, a small :func:`mlp` with Gaussian noise
    and one of its named activations is differentiated by hand, to the same result up to rounding.
    Any hook, autocast, half precision or an ``objective`` of your own turns that off.

    Args:
        model: It stays on its device and in its dtype; the data follow.
        x: A tensor, or a tuple or dict of the network's arguments; or a DataLoader that gives
            ``(x, y)``, ``(x1, x2, ..., y)`` or dicts with ``"labels"``. The training set is then
            the rows that it yields in one pass, which are read and counted first unless it is
            batched and collated in torch's default way.
        y: Targets, one for each of the N rows of the network's output. Leave them out with a
            DataLoader, or if ``x`` holds them as ``"labels"``.
        steps: How many updates to make. By default as many as the data need; or 1,000, if
            nothing is inferred.
        lr: The learning rate. By default it suits each layer; or it is 0.01, for Adam.
        samples: Weight draws of each member in a step.
        batch_size: Rows in a step. By default all, or 128 to 256 if some are held out. It is
            refused for a network whose :ref:`rows interact <rows>`.
        weights: ``[members, N]`` or ``[N]``, how many times each row counts: for a bootstrap,
            or 0 to hold a row out.
        groups: A label for each row, such as its patient. A group is held out as a whole, so
            that training stops, and the noise is set, for new groups.
        stop_early: Whether to stop once the held-out rows, at their recent pace, would gain under
            0.01 nats a row in the remaining steps. By default it does, unless ``steps`` is given.
            Either way the model gets the weights that served them best.
        per_member: ``x`` and ``y`` are tensors ``[members, N, ...]``, a data set for each member.
            So several data sets, splits or seeds train as one batch. Pad a shorter one with any
            valid rows, and give those a weight of 0.
        schedule: ``"constant"``; ``"cosine"``, down to 0 at the last step of this call; or a
            function from the step's number, which counts on from ``state``, to a factor for
            ``lr``. So two runs of 50 steps with ``"cosine"`` are not one of 100, since the first
            comes to rest. To pause one cosine, ask for 100 steps and stop it by a ``callback``.
            The default is a cosine if held-out rows choose the weights, and otherwise constant.
        objective: Replaces :meth:`PartialBayes.loss_terms`, and is called like it, with the
            model first. It is replayed only if you set its attribute ``capturable`` to True.
        callback: Is called as ``callback(step, model)``, with the number of steps made so far.
            A true result stops the training. Its random draws leave the training's alone.
        callback_every: Call it after every so many steps, and after the last; or a list of the
            steps after which to call it.
        condition: ``False`` leaves out that call, for you to make with options of your own.
        state: An earlier :attr:`History.state`. The run goes on for ``steps`` more, with that
            optimiser and those random streams, as if it had not stopped; but see ``schedule``.
        checkpoint: A file that is written about once a minute, and deleted at the end. After a
            kill, the same call goes on from it to the same result. With another model, seed,
            settings or data it is refused. The state of an ``objective`` or a ``callback`` is not
            in it, and an ``objective`` or a ``schedule`` whose code has changed goes unseen. In a
            :func:`~pbnn_core.runs.sweep` with ``resume``, none is needed; but a fit with a
            ``callback`` then starts afresh.
        seed: Fixes the weight draws, the batches and dropout.
        progress: Show a bar on stderr if training takes more than two seconds.

    Raises:
        FloatingPointError: The loss stopped being finite. After this, as after any error, the model
            is as it was; but Adam on a variational posterior goes back by 100 steps at most.

    Example:
        >>> import pbnn_core as pb
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> model = pb.PartialBayes(lambda: pb.mlp(1, 16, 1), members=3, seed=0)
        >>> history = pb.fit(model, x, 2 * x, steps=100, seed=0)
        >>> history.nll.shape, bool((history.nll[-1] < history.nll[0]).all())
        (torch.Size([100, 3]), True)
    """
    if not isinstance(model, PartialBayes):
        raise TypeError(f"model must be a PartialBayes, got {type(model).__name__}")
    request = Request(
        steps, lr, samples, batch_size, schedule, objective, groups, stop_early, condition
    )
    with _fitting(model) as keep_progress:
        data = for_model(model, x, y, weights, batch_size, per_member)
        run = Run(model, data, request, state, seed, checkpoint, callback, callback_every)
        with run.started() as trainer, _progress.bar(len(run.steps), "fit", show=progress) as bar:
            if run.plan.keeps_progress:
                keep_progress()
            for step, batch in zip(run.steps, run.batches(), strict=False):
                loss = trainer.step(batch, step, run.plan.factor(step, run.last))
                run.record(loss)
                bar.update()
                if run.callback_says_stop() or trainer.is_done:
                    break
                run.save_if_due()
            history = History(**run.so_far())
            run.finish(progress)
    return history


@contextlib.contextmanager
def _fitting(model: PartialBayes) -> Iterator[Callable[[], Any]]:
    """An error puts the model back as it was, unless the function that this gives was called."""
    was_training = model.training
    try:
        with contextlib.ExitStack() as undo, torch.enable_grad():
            undo.callback(model.snapshot())
            yield undo.pop_all
            undo.pop_all()
    finally:
        model.train(was_training).zero_grad()
        model.is_fitting = False
