"""Fit a model to a table, and predict other tables with it, with honest uncertainty."""

import argparse
import gc
import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import pbnn_core as pb
from pbnn_core._command import _options

_TABLE = "a CSV, TSV, whitespace-separated or xlsx file"


def fit(given: argparse.Namespace, options: dict[str, Any]) -> None:
    """Fit a model to the rows of TABLE that have a target, and save it."""
    out = given.out or Path(f"{given.table.stem}.safetensors")
    _options.check_output(out, _options.MODEL, given.table)
    tabular = _tabular()
    roles = {"task": given.task, "groups": given.groups, "weights": given.weights}
    problem = tabular.read_problem(given.table, given.target, **roles, **options)
    kinds = problem.known[problem.features].dtypes.map(lambda dtype: dtype.kind)
    for label, codes in {"Numbers": "iuf", "Dates": "M", "Text": "O"}.items():
        if names := [name for name, kind in kinds.items() if kind in codes]:
            _say(f"{label}: {', '.join(map(repr, names[:12]))}{', ...' * (len(names) > 12)}")
    if len(problem.unknown):
        _say(f"Rows left out for a blank target: {len(problem.unknown):,}")
    task = "classifier" if problem.is_classification else "regressor"
    _say(f"Fitting a {task} of {problem.target!r} to {len(problem.known):,} rows")
    settings = {"steps": given.steps, "device": given.device, "random_state": given.seed}
    problem.fit(progress=True, **settings).save(out)
    _announce(out)


def predict(given: argparse.Namespace, options: dict[str, Any]) -> None:
    """Write TABLE with predictions beside it. It is read as the training table was."""
    if not 0 < given.coverage < 1:
        raise ValueError(f"--coverage must lie between 0 and 1; got {given.coverage:g}")
    out = given.out or Path(f"{given.table.stem}-predictions.csv")
    _options.check_output(out, _options.PREDICTIONS, given.model, given.table)
    tabular = _tabular()
    from pbnn_core.tabular._files import read_rows

    model = tabular.load(given.model).set_params(progress=True)
    features = list(getattr(model, "feature_names_in_", []))
    conventions = getattr(model, "table_conventions_", {})
    rows, _, as_typed = read_rows(given.table, features, conventions, **options)
    count = f"{len(rows):,} row{'s' * (len(rows) > 1)}"
    _say(f"Predicting {count}")
    answers = tabular.predictions(model, rows, coverage=given.coverage)
    tabular.write_predictions(as_typed(), answers, out)
    if len(reasons := answers["reason"][answers["unfamiliar"]]):
        _say(f"warning: unfamiliar: {len(reasons):,} of {count}; in the first, {reasons.iloc[0]}")
    _announce(out)


def _tabular() -> Any:
    """Libraries live as long as the process. To search their objects for garbage, as they load and
    again at the end, would take a third of a short command's time."""
    gc.disable()
    try:
        return importlib.import_module("pbnn_core.tabular")
    finally:
        gc.freeze()
        gc.enable()


def _announce(out: Path) -> None:
    """Never into the results, which may go to the standard output."""
    print(f"Wrote {out}", file=sys.stdout if out.is_file() else sys.stderr)


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see {self.prog} --help\n")


def _parser() -> _Parser:
    parser = _Parser("pbnn", description=__doc__)
    parser.add_argument("--version", action="version", version=pb.__version__)
    commands = parser.add_subparsers(required=True)
    fitting, predicting = (
        commands.add_parser(f.__name__, help=f.__doc__, description=f.__doc__)
        for f in (fit, predict)
    )
    add = fitting.add_argument
    add("table", type=Path, metavar="TABLE", help=_TABLE)
    add("--target", required=True, metavar="NAME", help="the column to predict")
    add("--ignore", action="append", help="columns to hide from the model, separated by commas")
    add(
        "--groups",
        metavar="NAME",
        help="a column, such as patient, whose rows are held out together",
    )
    add("--weights", metavar="NAME", help="a column that says how much each row counts")
    tasks = "auto", "regression", "classification"
    add("--task", choices=tasks, default="auto", help="auto takes a text target for classes")
    add("--steps", type=int, help="the most training steps; by default, to suit the table")
    add("--seed", type=int, default=0, help="the same seed gives the same model (default: 0)")
    add("--device", default="cpu", help="cpu (the default), cuda, cuda:N or auto")
    add("-o", "--out", type=Path, help="the model (default: the table's name, as .safetensors)")
    add = predicting.add_argument
    add("model", type=Path, metavar="MODEL", help="a file from pbnn fit")
    add("table", type=Path, metavar="TABLE", help=_TABLE)
    add("--coverage", type=float, default=0.9, help="of the intervals (default: 0.9)")
    add("-o", "--out", type=Path, help="a .csv or .xlsx file (default: TABLE-predictions.csv)")
    for command, function in ((fitting, fit), (predicting, predict)):
        command.set_defaults(run=function)
        group = command.add_argument_group("reading the table, if a message asks for one")
        for name, text in _options.READING.items():
            action = "append" if name in _options.LISTS else "store"
            group.add_argument(_flag(name), action=action, metavar="VALUE", help=text)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(arguments)
    typed = {name: vars(given).get(name) for name in (*_options.READING, "ignore")}
    texts = {k: ",".join(v) if isinstance(v, list) else v for k, v in typed.items() if v}
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        with _options.plain_warnings(_flag):
            given.run(given, _options.parse(texts))
    except KeyboardInterrupt:
        sys.exit("error: interrupted")
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        line = " ".join(_options.respell(error, _flag).splitlines())
        sys.exit(f"error: {line or 'out of memory'}")
    finally:
        signal.signal(signal.SIGTERM, handler)
