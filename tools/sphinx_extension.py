"""Repairs to the built pages. Sphinx loads this file alone, from the staged book."""

import pkgutil
from typing import Any

from sphinx import addnodes

_defined_in: dict[str, str] = {}


def _point_at_inherited_methods(app: Any, doctree: Any) -> None:
    """viewcode looks for a method's source in its class, and never in the class's bases."""
    for node in doctree.findall(addnodes.desc_signature):
        if node.parent.get("objtype") == "method":
            method = pkgutil.resolve_name(f"{node['module']}:{node['fullname']}")
            if method.__qualname__ not in node["fullname"] and "pbnn_core" in method.__module__:
                node["fullname"] = method.__qualname__
                if method.__qualname__ not in _defined_in:  # the target of the link back
                    node["ids"].append(f"{node['module']}.{method.__qualname__}")
                _defined_in[method.__qualname__] = method.__module__


def _drop_thebe(app: Any, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    """The book does not use it, and Jupyter Book adds its script twice, which throws an error."""
    context["script_files"] = [
        script
        for script in context["script_files"]
        if "thebe" not in f"{script.filename} {script.attributes}"
    ]


def _number_results_after_their_chapter(app: Any, env: Any) -> list[str]:
    """A page of full results goes on counting figures and equations, as its notebook does."""
    for page, kinds in env.toc_fignumbers.items():
        if page.endswith("_results"):
            chapter = page.removesuffix("_results")
            number = int(chapter.rpartition("/")[2][:2])
            for kind, numbers in kinds.items():
                first = len(env.toc_fignumbers.get(chapter, {}).get(kind, {})) + 1
                numbers.update({name: (number, i) for i, name in enumerate(numbers, first)})
    return []


def setup(app: Any) -> dict[str, bool]:
    app.setup_extension("sphinx.ext.viewcode")
    app.connect("doctree-read", _point_at_inherited_methods, priority=400)
    app.connect("viewcode-follow-imported", lambda app, module, name: _defined_in.get(name))
    app.connect("html-page-context", _drop_thebe, priority=900)
    app.connect("env-get-updated", _number_results_after_their_chapter, priority=900)
    return {"parallel_read_safe": False}
