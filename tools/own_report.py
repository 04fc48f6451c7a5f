"""`make report`: the chapter on one's own data, run on a file and rendered as one HTML page."""

import html
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from markdown_it import MarkdownIt

from pbnn_core import report
from pbnn_core._command import _options
from pbnn_core._files import write_atomically
from tools import notebooks
from tools.execute import execute
from tools.options import ROOT, Refused, all_chapters

_FILES = {
    "model.safetensors": _options.MODEL,
    "predictions.csv": _options.PREDICTIONS,
    "report.html": rb'<!doctype html>\n<html lang="en">.*\n.*\n<title>Predicting ',
}
_FIGURE = re.compile(r"```\{glue:figure\} (\S+)\n:name: .*?\n:alt: (.*?)\n\n(.*?)```", re.S)
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem }
h1, p, li, pre { overflow-wrap: anywhere } li { margin: .5rem 0 }
img { max-width: 100% } pre { white-space: pre-wrap; font: inherit }
.table { overflow-x: auto } table { border-collapse: collapse; margin: 1rem 0 }
td, th { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd }
tbody th { text-align: left; font-weight: normal }
"""


def make(variables: Mapping[str, str], profile: str, device: str, seed: int, jobs: int) -> Path:
    """Takes the ``REPORT_*`` variables. Nothing is written unless the whole run succeeds."""
    prefix = "REPORT_"
    given = {
        k[len(prefix) :].lower(): v for k, v in variables.items() if k.startswith(prefix) and v
    }
    if "data" not in given or "target" not in given:
        raise Refused("name a file and a column, as in: make report DATA=mine.csv TARGET=price")
    data, target = Path(given.pop("data")).expanduser().resolve(), given.pop("target")
    out = Path(given.pop("out", Path("reports", data.stem))).expanduser()
    try:
        options = _options.parse(given)
        if "predict" in options:
            options["predict"] = str(Path(options["predict"]).expanduser().resolve())
        with _options.plain_warnings(str.upper):
            problem = report.read_problem(
                data, target, **options
            )  # bad input fails before any training
        if problem.groups and problem.known[problem.groups].nunique() < 10:
            raise ValueError(f"a report needs at least 10 groups in {problem.groups!r}")
        for name, own in _FILES.items():
            _options.check_output(out / name, own, data, options.get("predict", data))
    except (ValueError, OSError) as error:
        raise Refused(_options.respell(error, str.upper)) from None

    chapter = next(c for c in all_chapters(ROOT) if c.name.endswith("your_own_data"))
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as name:
        folder = Path(name).resolve()
        parameters = {"profile": profile, "device": device, "seed": seed, "options": options}
        parameters |= {"data": str(data), "target": problem.target, "folder": str(folder)}
        title = f"Predicting {target} from {data.name}"
        if profile == "quick":
            title += " (a quick trial: the model is barely trained)"
        page = render(execute(chapter, parameters, jobs), title, problem.is_classification)
        write_atomically(folder / "report.html", page)
        for file in _FILES:
            write_atomically(out / file, (folder / file).read_bytes())
    return out


def render(notebook: notebooks.Notebook, title: str, is_classification: bool) -> str:
    """The text, tables and figures, without the code. The chapter escapes its own HTML."""
    markdown, parts = MarkdownIt(), []
    left_out = {"book-only", "regression" if is_classification else "classification"}
    images: dict[str, str] = {}

    def figure(found: re.Match[str]) -> str:
        return (
            f'<img alt="{found[2]}" src="data:image/png;base64,{images[found[1]]}">\n\n{found[3]}'
        )

    for cell in notebook.cells:
        if left_out & set(notebooks.tags(cell)):
            continue
        if cell.cell_type == "markdown":
            parts.append(markdown.render(_FIGURE.sub(figure, cell.source)))
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if notebooks.GLUED_IMAGE in data:
                images[output.metadata.scrapbook.name] = data[notebooks.GLUED_IMAGE]
            elif "text/html" in data:
                parts.append(f'<div class="table">{data["text/html"]}</div>')
            elif "text" in output:
                parts.append(f"<pre>{html.escape(_options.respell(output.text, str.upper))}</pre>")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{html.escape(title)}</h1>\n{''.join(parts)}</html>\n"
    )
