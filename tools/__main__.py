"""The commands behind the make targets. They take the make variables from the environment."""

import argparse
import gc
import os
import signal
import sys

import joblib

from pbnn_core._files import check_writable
from tools import book, machine, notebooks, own_report, publishing, site, standalone
from tools.options import ROOT, Interrupted, Options, Refused, read
from tools.plain_markdown import Translator


def html(options: Options) -> None:
    check_writable(site.HTML.parent)
    site.build(ROOT, {}, site.HTML, repository=options.repository)
    print("The site is in _build/html; `make serve` shows it.")


def report(options: Options) -> None:
    device = machine.device(options)
    jobs = options.jobs or (min(joblib.cpu_count(), 5) if device == "cpu" else 1)
    out = own_report.make(os.environ, options.profile or "full", device, options.seed, jobs)
    print(f"Wrote report.html, predictions.csv and model.safetensors in {out}")


def sync(options: Options) -> None:
    for chapter in options.chapters:
        notebook = notebooks.with_new_text(chapter, notebooks.read(chapter.published))
        notebooks.write(notebook, chapter.published)


def lab(options: Options) -> None:
    folder, translate = ROOT / "_build" / "lab", Translator(ROOT)
    for chapter in options.chapters:
        path = folder / chapter.published.name
        if path.exists():
            print(f"Keeping your copy {path.relative_to(ROOT)}; delete it to start afresh.")
            continue
        notebooks.write(standalone.notebook(chapter, translate), path)
    first = folder / options.chapters[0].published.name
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", str(first)])


def main() -> None:
    functions = (book.book, html, report, publishing.publish, publishing.baseline, sync, lab)
    commands = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser("python -m tools", description=__doc__)
    parser.add_argument("command", choices=commands)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # the libraries are no garbage, and searching them slows the exit
    try:
        options = read(os.environ, ROOT)
        if not options.graphs:
            os.environ["PBNN_CUDA_GRAPHS"] = "0"
        commands[parser.parse_args().command](options)
    except (Interrupted, KeyboardInterrupt) as error:
        sys.exit(f"error: {str(error) or 'interrupted'}. The same command goes on from here.")
    except (Refused, OSError) as error:  # the latter for a full disk or a read-only folder, say
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
