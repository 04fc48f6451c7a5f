"""What a release offered keeps working. Each `VERSION.txt` here lists it, and is never edited.

The only exceptions are those in the first column of the tables in `CHANGELOG.md`.
"""

import ast
import contextlib
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

import pbnn_core as pb
from tests.released import describe
from tools.options import ROOT

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


def parameters(signature):
    """Each parameter's kind and the text of its default, by name, in order."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    kinds = {a.arg: "positional-only" for a in arguments.posonlyargs}
    kinds |= {a.arg: "positional" for a in arguments.args}
    defaults = [None] * (len(kinds) - len(arguments.defaults)) + arguments.defaults
    kinds |= {a.arg: "keyword-only" for a in arguments.kwonlyargs}
    defaults += arguments.kw_defaults
    found = {
        name: (kind, default and ast.unparse(default))
        for (name, kind), default in zip(kinds.items(), defaults, strict=True)
    }
    for name, argument in {"*args": arguments.vararg, "**kwargs": arguments.kwarg}.items():
        if argument:
            found[name] = ("variadic", "empty")
    return found


def signature_breaks(released, current):
    """Pairs of an argument and what became of it."""
    old, new = parameters(released), parameters(current)
    for position, (name, (kind, default)) in enumerate(old.items()):
        if name not in new:
            yield name, f"the argument {name} is gone"
        elif new[name][0] != kind:
            yield name, f"{name} was {kind}, and is {new[name][0]}"
        elif kind.startswith("positional") and list(new).index(name) != position:
            yield name, f"{name} has moved"
        elif default is not None and new[name][1] != default:
            yield name, f"the default of {name} was {default}, and is {new[name][1] or 'gone'}"
    for name, (kind, default) in new.items():
        if name not in old and default is None:
            yield name, f"the new argument {name} is required"
        elif name not in old and kind == "positional" and "*args" in old:
            yield name, f"the new argument {name} takes the first of *args"


def find(name):
    return functools.reduce(getattr, name.split("."), pb)


def is_set_on_instances(cls, attribute):
    """Whether the class or a base declares it, assigns it or registers it as a buffer."""
    pattern = rf'self\.{attribute}\b(?:: [^=\n]+|(?:, [\w.]+)*) = |register_\w+\(\s*"{attribute}"'
    return any(
        attribute in inspect.get_annotations(base) or re.search(pattern, inspect.getsource(base))
        for base in cls.__mro__
        if describe.is_ours(base)
    )


def package_breaks(line):
    """Pairs of the argument that is concerned, if any, and what became of it."""
    name, released, base = re.fullmatch(r"([\w.]+)(\(.*\))?(?: extends (.+))?", line).groups()
    path, _, last = name.rpartition(".")
    try:
        owner = find(path) if path else pb
    except AttributeError:
        return [(None, f"{path} is gone")]
    if inspect.ismodule(owner) and last not in owner.__all__:
        return [(None, "it is no longer exported")]
    if not hasattr(owner, last):
        is_attribute = inspect.isclass(owner) and not released and is_set_on_instances(owner, last)
        return [] if is_attribute else [(None, "it is gone")]
    thing = getattr(owner, last)
    if base:
        parent = torch.nn.Module if base == "torch.nn.Module" else find(base)
        return [] if issubclass(thing, parent) else [(None, "it no longer does")]
    if not released:
        return [(None, "it has become a function")] if callable(thing) else []
    if not callable(thing):
        return [(None, "it can no longer be called")]
    return list(signature_breaks(released, describe.signature(thing)))


def breaks(release, root=ROOT):
    """Why each thing is broken, by the entry that the changelog must have for it."""
    in_repository, found = set(describe.repository_lines(root)), {}
    for line in release.read_text(encoding="utf-8").splitlines():
        if line.startswith(("make ", "chapter ")):
            found |= {} if line in in_repository else {line: "it is gone"}
        else:
            name = line.partition("(")[0]
            found |= {f"{name}({arg})" if arg else name: why for arg, why in package_breaks(line)}
    return found


def additions(release):
    """The arguments that are new since then. The default of one may change what old calls do."""
    for name, released in re.findall(r"^([\w.]+)(\(.*\))$", release.read_text("utf-8"), re.M):
        with contextlib.suppress(AttributeError, TypeError):  # that is among the breaks
            new = parameters(describe.signature(find(name))).keys() - parameters(released).keys()
            yield from (f"{name}({argument})" for argument in new)


def listed(changelog):
    """The code in the first column of its tables."""
    cells = re.findall(r"^\|([^|\n]*)\|", changelog, re.M)
    return {entry for cell in cells for entry in re.findall(r"`([^`]+)`", cell)}


def disagreements(found, added, changelog):
    """An entry such as ``fit(steps)`` says that a signature has changed. One with no argument,
    such as ``History.kl``, may speak of behaviour alone, which no signature shows."""
    entries = listed(changelog)
    signatures = {entry for entry in entries if re.fullmatch(r"[\w.]+\(\**\w+\)", entry)}
    unlisted = [f"{entry}: {why}" for entry, why in found.items() if entry not in entries]
    unchanged = sorted(signatures - found.keys() - added)
    return unlisted + [f"{entry}: listed, but unchanged" for entry in unchanged]


def test_every_released_name_and_signature_is_kept_or_in_the_changelog():
    assert RELEASES
    found = {entry: why for release in RELEASES for entry, why in breaks(release).items()}
    added = {entry for release in RELEASES for entry in additions(release)}
    assert "fit(callback)" in added and "fit(seed)" not in added
    assert disagreements(found, added, (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    ("changelog", "expected"),
    [
        ("| `fit(steps)`, `fit(lr)` | Pass them |", []),
        ("| `fit(steps)` | |\n| `fit(lr)` | |\n| `History.kl` | |", []),
        ("| `fit(steps)` | As for `fit(lr)` |\n\nAnd `fit(lr)`.", ["fit(lr): moved"]),
        ("| `fit(steps)`, `fit(lr)`, `fit(groups)` | |", []),
        ("| `fit` | |", ["fit(steps): gone", "fit(lr): moved"]),
        ("| `fit(steps)`, `fit(lr)`, `fit(seed)` | |", ["fit(seed): listed, but unchanged"]),
    ],
)
def test_the_changelog_admits_exactly_what_it_lists(changelog, expected):
    found = {"fit(steps)": "gone", "fit(lr)": "moved"}
    assert disagreements(found, {"fit(groups)"}, changelog) == expected


@pytest.mark.parametrize(
    ("now", "why"),
    [
        (lambda x, lr=0.1, *, seed=None: 0, None),
        (lambda x=0, lr=0.1, more=1, *, first=2, seed=None: 0, None),
        (lambda x, rate=0.1, *, seed=None: 0, "the argument lr is gone"),
        (lambda x, lr=0.1, **options: 0, "the argument seed is gone"),
        (lambda x, lr=0.2, *, seed=None: 0, "the default of lr was 0.1, and is 0.2"),
        (lambda x, lr=0.1, *, seed: 0, "the default of seed was None, and is gone"),
        (lambda x, lr=0.1, *, seed=None, more: 0, "the new argument more is required"),
        (lambda x, more=1, lr=0.1, *, seed=None: 0, "lr has moved"),
        (lambda x, *, lr=0.1, seed=None: 0, "lr was positional, and is keyword-only"),
    ],
)
def test_a_changed_signature_is_noticed_and_a_new_option_allowed(now, why, monkeypatch):
    monkeypatch.setattr(pb, "fit", now)
    found = package_breaks("fit(x, lr=0.1, *, seed=None)")
    assert [reason for _, reason in found] == ([why] if why else [])
    assert all(argument in reason.split() for argument, reason in found)


@pytest.mark.parametrize("name", ["metrics.rmse", "Predictive.interval", "Predictive.mean"])
def test_a_removed_name_is_noticed(name, monkeypatch):
    owner, _, last = name.rpartition(".")
    monkeypatch.delattr(find(owner), last)
    assert breaks(RELEASES[0])[name] == "it is gone"


def test_a_removed_target_variable_or_chapter_is_noticed(tmp_path):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    makefile = makefile.replace("\nserve:", "\nshow:").replace(" DAY_FIRST ", " ")
    (tmp_path / "Makefile").write_text(makefile, encoding="utf-8")
    gone = {entry for entry, why in breaks(RELEASES[0], tmp_path).items() if why == "it is gone"}
    assert {"make serve", "make DAY_FIRST=", "chapter book/scores/13_sampling"} <= gone
    assert "make book" not in gone
