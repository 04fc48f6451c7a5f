"""Describe a release, one name a line. From the root of its tree, with its package installed:

python tests/released/describe.py > tests/released/VERSION.txt
"""

import inspect
import re
from pathlib import Path

import torch
import yaml

import pbnn_core as pb

SPECIAL_METHODS = ("__call__", "__getitem__", "__len__")


class Text(str):
    """A default that a signature prints without quotes."""

    __repr__ = str.__str__


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("pbnn_core")


def signature(function):
    """Without annotations, and with defaults that read the same in every process."""
    if inspect.isclass(function) and not any(
        is_ours(base) and {"__init__", "__new__"} & vars(base).keys() for base in function.__mro__
    ):
        return "()"
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if inspect.isroutine(default) or (inspect.isclass(default) and default != parameter.empty):
            default = Text(default.__name__)
        elif repr(default) == "<factory>":
            default = Text("factory")
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def exported(module=pb, prefix=""):
    """Every public object, by its name under ``pbnn_core``."""
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from exported(thing, f"{name}.")
        else:
            yield prefix + name, thing


def documented_members(cls, page):
    """What the class's own source, its docstring or the API page documents."""
    source = inspect.getsource(cls)
    names = re.findall(r"^ *#: .*\n *(?:self\.)?(\w+)", source, re.M)
    names += vars(cls).get("__dataclass_fields__") or vars(cls).get("_fields", ())
    for section in re.findall(r"Attributes:\n(.*?)\n\n", cls.__doc__, re.S):
        names += re.findall(r"^ *(\w+): ", section, re.M)
    directive = re.search(
        rf"autoclass:: (?:pbnn_core\.)?{cls.__name__}\n(?: *:members:(.*))?", page
    )
    if directive and directive[1]:
        names += directive[1].replace(",", " ").split()
    elif not directive or directive[1] == "":
        for name, member in vars(cls).items():
            if (callable(member) or hasattr(member, "__get__")) and member.__doc__:
                names.append(name)
    public = {name for name in names if not name.startswith("_")}
    return sorted(public | (vars(cls).keys() & SPECIAL_METHODS))


def package_lines(page):
    names = dict(exported())
    for name, thing in names.items():
        yield name + signature(thing) if callable(thing) else name
        if not inspect.isclass(thing):
            continue
        for other, base in names.items():
            if base is not thing and inspect.isclass(base) and issubclass(thing, base):
                yield f"{name} extends {other}"
        if issubclass(thing, torch.nn.Module):
            yield f"{name} extends torch.nn.Module"
        for member in documented_members(thing, page):
            value = getattr(thing, member, None)
            yield f"{name}.{member}" + (signature(value) if callable(value) else "")


def repository_lines(root):
    """The make targets, the variables that each takes, all other variables, and the chapters."""
    makefile = (root / "Makefile").read_text(encoding="utf-8")
    for target, about in re.findall(r"^([a-z-]+):(?:.*## (.*))?", makefile, re.M):
        yield f"make {target}"
        yield from (f"make {target} {name}" for name in re.findall(r"[A-Z_]+=", about))
    settings = makefile.partition("\nifeq")[0]
    names = re.findall(r"^(?:export )?([A-Z_]+) [:?]?=", settings, re.M)
    names += re.search(r"foreach name,([A-Z_ ]+),", settings)[1].split()
    yield from (f"make {name}=" for name in names)
    for source in sorted(root.glob("book/*/[0-9][0-9]_*.py"), key=lambda path: path.name):
        yield f"chapter {source.relative_to(root).with_suffix('').as_posix()}"
    for moved in root.glob("_moved.yml"):  # the site redirects from these
        yield from (f"chapter {old}" for old in yaml.safe_load(moved.read_bytes()))


if __name__ == "__main__":
    page = Path("book/reference/api.md").read_text(encoding="utf-8")
    print(*package_lines(page), *repository_lines(Path()), sep="\n")
