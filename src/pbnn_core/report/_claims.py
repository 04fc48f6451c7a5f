"""Judging a source's claim by one rule, and recording the result for the claims ledger."""

import html
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy

from pbnn_core import _checks
from pbnn_core.report._outputs import show
from pbnn_core.runs import Run


def confidence_interval(values: Any) -> tuple[float, float, float]:
    """The mean of independent repeats, and the ends of its 95% Student-t interval.

    Example:
        >>> [round(end, 2) for end in confidence_interval([1.0, 2.0, 3.0])]
        [2.0, -0.48, 4.48]
    """
    values = np.asarray(values, dtype=float)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise ValueError(f"values must be a non-empty list of finite numbers, got {values}")
    mean, count = float(values.mean()), len(values)
    if count == 1:
        return mean, -math.inf, math.inf
    half = float(scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(values))
    return mean, mean - half, mean + half


def claim(
    run: Run,
    section: str,
    statement: str,
    *,
    source: str,
    measure: str,
    values: Mapping[str, Any],
    above: float = -math.inf,
    below: float = math.inf,
    log: bool = False,
    spec: str = ".2f",
) -> str:
    """Judge a claim by the rule of the :ref:`ledger <ledger>`, show its answer, and record it.

    Args:
        run: ``quick`` gives no verdict.
        section: The label of the section that tests the claim.
        statement: The claim, as a sentence of Markdown.
        source: ``"paper"`` or ``"talk"`` for their claims, and ``"book"`` for one of our own.
        measure: What ``values`` measure.
        values: For each condition, a list of independent repeats, or one exact number.
        above: The claim is that the measure exceeds this,
        below: and is less than this.
        log: Take the mean and its interval on a log scale, as suits ratios.
        spec: How to format the numbers.

    Returns:
        The verdict.

    Example:
        >>> import torch
        >>> run = Run("full", torch.device("cpu"), seed=0)
        >>> claim(run, "speed", "It is faster.", source="book", measure="time ratio",
        ...       values={"small": [0.5, 0.6, 0.4], "large": [1.1, 0.9, 1.0]}, below=1)
        It is faster.
              time ratio  95% interval    below 1?
        small       0.50  0.25 to 0.75         yes
        large       1.00  0.75 to 1.25  unresolved
        Verdict: holds in some cases, unresolved in the rest.
        'holds in some cases, unresolved in the rest'
    """
    _checks.one_of("source", source, ("paper", "talk", "book"))
    limits = {"above": above, "below": below}
    rule = " and ".join(f"{side} {at:g}" for side, at in limits.items() if math.isfinite(at))
    if not (rule and above < below and values):
        raise ValueError("a claim needs values, and a range for them from above=, below= or both")
    rows = {}
    for condition, repeats in values.items():
        exact = np.ndim(repeats) == 0
        mean, low, high = (_log_interval if log else confidence_interval)(np.atleast_1d(repeats))
        interval = f"{low:{spec}} to {high:{spec}}" if math.isfinite(high) else "none"
        if exact:
            low, high, interval = mean, mean, "exact"
        outside = high <= above or low >= below
        met = "yes" if above < low and high < below else "no" if outside else "unresolved"
        rows[condition] = [format(mean, spec), interval, met if run.gives_verdicts else "–"]
    verdict = _verdict({met for *_, met in rows.values()}) if run.gives_verdicts else "none"
    record = {"section": section, "statement": statement, "source": source, "measure": measure}
    _show(record | {"rule": rule, "rows": rows, "verdict": verdict})
    return verdict


def answer(record: Mapping[str, Any]) -> str:
    """A recorded claim's answer in words, which name the conditions of each outcome."""
    if record["verdict"] == "none":
        return "A quick run is too small to say."
    words = {"yes": "Yes", "no": "No", "unresolved": "Unresolved"}
    conditions: dict[str, list[str]] = {outcome: [] for outcome in words}
    for condition, (_, _, outcome) in record["rows"].items():
        conditions[outcome].append(str(condition))
    found = {words[outcome]: names for outcome, names in conditions.items() if names}
    if len(found) == 1 and (count := len(record["rows"])) > 3:
        return f"{next(iter(found))} in all {count} cases."
    return " ".join(f"{word} for: {'; '.join(names)}." for word, names in found.items())


def _show(record: Mapping[str, Any]) -> None:
    columns = [record["measure"], "95% interval", f"{record['rule']}?"]
    frame, statement = pd.DataFrame(record["rows"], columns).T, record["statement"]
    text = f"{statement}\n{frame.to_string()}\nVerdict: {record['verdict']}."
    markup = (
        f"<p><b>Claim: {html.escape(statement)}</b><br>{html.escape(answer(record))}</p>\n"
        f"<details><summary>The measurements</summary>\n{frame.to_html(border=0)}\n</details>"
    )
    visible = {"text/html": markup, "text/plain": text}
    if not show(visible, f"claim: {statement}", {"text/plain": json.dumps(record)}):
        print(text)


def _log_interval(values: Any) -> tuple[float, float, float]:
    if (values <= 0).any():
        raise ValueError(f"values must be positive for a log scale, got {values}")
    mean, low, high = np.exp(confidence_interval(np.log(values)))
    return mean, low, high


def _verdict(answers: set[str]) -> str:
    if "yes" in answers:
        if "no" in answers:
            return "holds under conditions"
        return "holds" if len(answers) == 1 else "holds in some cases, unresolved in the rest"
    return "does not hold" if "no" in answers else "not testable at this size"
