"""The HTML report: one file, with no script and nothing to fetch."""

from pathlib import Path

from commtune.files import write_atomic
from commtune.results.report.page import comparison_page, run_page
from commtune.results.report.run import read_run


def write_report(run: Path, other: Path | None = None, out: Path | None = None) -> Path:
    """Write RUN/report.html or, given a later run, RUN/comparison.html. Returns the path."""
    if other is None:
        name, page = "report.html", run_page(read_run(run))
    else:
        name, page = "comparison.html", comparison_page(read_run(run), read_run(other))
    path = out or run / name
    write_atomic(path, page)
    return path
