"""`ftkit report`: compare runs in one HTML page. It imports no ML library."""

from pathlib import Path

from ftkit.cli.arguments import Parser
from ftkit.report.page import write_page
from ftkit.report.runs import find_runs, read_run
from ftkit.runtime import log


def main(argv: list[str]) -> None:
    """Read the runs, write their page, and print its path."""
    description = "Compare runs in one HTML page that needs no network. They need not have finished."
    parser = Parser("ftkit report", description=description)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or one with runs in it, as a sweep's")
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: report.html")
    arguments = parser.parse_intermixed_args(argv)
    runs = [read_run(name, folder) for name, folder in find_runs(arguments.runs).items()]
    for run in runs:
        for note in run.notes:
            log.warn(f"{run.name}: {note}")
    print(log.printable(str(write_page(runs, Path(arguments.output).expanduser()))))
