"""`make book`: execute the chapters, and build a site from this run."""

from tools import findings, machine, notebooks, schedule, site
from tools.execute import execute
from tools.notebooks import Notebook
from tools.options import ROOT, Chapter, Options

_QUICK = "This site holds quick runs, which are too small to support a conclusion."
_FAILED = (
    "This chapter did not finish in your build, so this page is the published version, not your "
    "run. The end of the build's output gives the cause."
)


def book(options: Options) -> None:
    device = machine.device(options)
    profile = options.profile or ("quick" if device == "cpu" else "full")
    print(
        f"Running the {profile} profile on {device}. To change that, add PROFILE=quick|full|paper"
    )
    print("or DEVICE=cpu|cuda to the command; CHAPTERS=1,3 runs only those chapters.", flush=True)
    parameters = {"profile": profile, "device": device, "seed": options.seed}
    jobs = machine.jobs(options, profile, device)
    finished = schedule.FinishedChapters("book", options, profile, device)

    def work(chapter: Chapter) -> Notebook:
        long_runs = notebooks.long_runs(notebooks.source(chapter)) if profile == "full" else []
        store = {"folder": str(chapter.results), "long_runs": long_runs}
        return execute(chapter, parameters, jobs, options.scheduler, store)

    done, failed = schedule.run_chapters(options, finished, work)
    contradicted = [
        f"  {chapter.name}: {check}"
        for chapter, notebook in done.items()
        for check in findings.contradicted(notebook)
    ]
    pages = {
        chapter: findings.marked(notebooks.as_page(notebook, profile, options.seed))
        for chapter, notebook in done.items()
    }
    for chapter in failed:
        if chapter.published.is_file():
            published = notebooks.read(chapter.published)
            pages[chapter] = notebooks.with_notice(published, "warning", _FAILED)
    site.build(ROOT, pages, site.HTML, _QUICK if profile == "quick" else "", options.repository)
    print("The site is in _build/html; `make serve` shows it.")
    if contradicted:
        print("This run contradicts these findings, which are marked on their pages:")
        print(*contradicted, sep="\n", flush=True)
    schedule.raise_if_failed(failed, "The site shows the published version, marked as such.")
    finished.clear()
