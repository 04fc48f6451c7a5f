"""The book's MyST, rewritten as the Markdown that plain Jupyter and Colab can show."""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml
from pybtex.database import Entry, parse_file
from pybtex.richtext import Text

from tools import notebooks
from tools.options import all_chapters

_LABEL = re.compile(r"^\(([\w-]+)\)=\n+(?=#+ (.*))", re.M)
_EQUATION = re.compile(r"\$\$ \(([\w-]+)\)")
_FIGURE = re.compile(r"\{glue:figure\} \S+\n(?::.*\n)*?:name: (\S+)")
_DIRECTIVE = re.compile(r"^(`{3,}|:{3,})\{([\w:-]+)\} ?(.*)\n((?::\w.*\n)*)((?s:.*?))^\1$", re.M)
_ROLE = re.compile(r"\{([a-z:]+)\}`([^`]+)`")


class Translator:
    """It knows the book's sections, equations, figures, references and TeX macros."""

    def __init__(self, root: Path) -> None:
        config = yaml.safe_load((root / "_config.yml").read_text(encoding="utf-8"))
        mathjax = config.get("sphinx", {}).get("config", {}).get("mathjax3_config", {})
        self._macros: dict[str, str] = mathjax.get("tex", {}).get("macros", {})
        self._works: dict[str, Entry] = {
            key: entry
            for file in config.get("bibtex_bibfiles", [])
            for key, entry in parse_file(root / file).entries.items()
        }
        self._pages: dict[str, str] = {}
        self._sections: dict[str, str] = {}
        self.equations: dict[str, str] = {}
        self.figures: dict[str, str] = {}
        for path in root.glob("book/**/*.md"):
            text = path.read_text(encoding="utf-8")
            if title := re.search(r"^# (.*)", text, re.M):
                self._add_page(path.stem, f"the book's page “{title[1]}”", text)
        for chapter in all_chapters(root):
            text = "\n\n".join(
                cell.source
                for cell in notebooks.source(chapter).cells
                if cell.cell_type == "markdown" and "remove-cell" not in notebooks.tags(cell)
            )
            self._add_page(chapter.name, f"chapter {chapter.number}", text)
            for pattern, numbers in ((_EQUATION, self.equations), (_FIGURE, self.figures)):
                for position, label in enumerate(pattern.findall(text), 1):
                    numbers[label] = f"{chapter.number}.{position}"

    def _add_page(self, name: str, description: str, text: str) -> None:
        self._pages[name] = description
        for label, heading in _LABEL.findall(text):
            own = heading in description
            self._sections[label] = description if own else f"“{heading}” in {description}"

    def __call__(self, text: str, glued: Mapping[str, str]) -> str:
        """``glued`` has the text of the numbers that it quotes."""
        text = _LABEL.sub("", text)
        while _DIRECTIVE.search(text):  # the outermost first
            text = _DIRECTIVE.sub(self._directive, text)
        text = _EQUATION.sub(lambda found: f"\\tag{{{self.equations[found[1]]}}}\n$$", text)
        text = _ROLE.sub(lambda found: self._role(found[1], found[2], glued), text)
        return re.sub(r"\\([A-Za-z]+)", lambda found: self._macros.get(found[1], found[0]), text)

    def _directive(self, found: re.Match[str]) -> str:
        _, kind, title, options, body = found.groups()
        if kind == "dropdown":
            return f"<details><summary>{title}</summary>\n\n{body}\n</details>\n"
        if kind == "glue:figure":  # the cell above shows the picture
            name = re.search(r":name: (\S+)", options)
            return f"**Figure{f' {self.figures[name[1]]}' if name else ''}.** {body.strip()}\n"
        heading = title if kind == "admonition" else kind.capitalize()
        return f"**{heading}**\n\n{'' if kind == 'admonition' else title}\n{body}"

    def _role(self, role: str, content: str, glued: Mapping[str, str]) -> str:
        if role.startswith("cite"):
            works = [self._work(key.strip(), role == "cite:t") for key in content.split(",")]
            return ", ".join(works) if role == "cite:t" else f"({'; '.join(works)})"
        if role == "glue:text":
            return glued[content]
        if own_words := re.fullmatch(r"(.*?)\s*<.*>", content, re.S):
            return own_words[1]
        match role:
            case "eq":
                return f"Eq. ({self.equations[content]})"
            case "numref":
                return f"Figure {self.figures[content]}"
            case "ref":
                return self._sections[content]
            case "doc":
                return self._pages[Path(content).name]
        return f"`{content.rpartition('.')[2] if content.startswith('~') else content}`"

    def _work(self, key: str, in_sentence: bool) -> str:
        entry = self._works[key]
        names = [str(Text.from_latex(" ".join(p.last_names))) for p in entry.persons["author"]]
        authors = " and ".join(names) if len(names) < 3 else f"{names[0]} et al."
        year = entry.fields["year"]
        words = f"{authors} ({year})" if in_sentence else f"{authors}, {year}"
        return f"[{words}]({entry.fields['url']})" if "url" in entry.fields else words
