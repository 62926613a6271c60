"""Turns the --json output of `compare` and `footprint` into Markdown tables and a chart."""

import argparse
import fileinput
import sys
from pathlib import Path

from . import chart
from .results import FAMILIES, FOOTPRINT, Result, best, number, ratio

Scenarios = dict[str, list[Result]]

FOOTPRINT_ROWS = {
    "idle_mb": "Memory at rest, MiB",
    "busy_mb": "Peak memory in `busy`, MiB",
    "connection_bytes": "Bytes for each idle connection",
    "returned_mb": "Given back after they close, MiB",
    "kept_mb": "Not given back, MiB",
    "ready_ms": "From start to first answer, ms",
    "idle_cpu_percent": "CPU at rest, % of a core",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="by default stdin; a later result replaces an earlier one")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw CPU time for each request")
    args = parser.parse_args()
    scenarios = read(args.files)
    footprint = scenarios.pop(FOOTPRINT, [])
    if args.chart:
        args.chart.write_text(chart.draw(scenarios))
    tables = []
    if scenarios:
        tables.append(by_scenario(scenarios, "CPU, µs", "cpu_us", {"Best peer": None, "Envoy": "envoy"}))
        tables.append(by_scenario(scenarios, "p99, µs", "p99_us", {"Best peer": None}))
        tables.append(by_scenario(scenarios, "Peak memory, MiB", "peak_mb", {"Best peer": None}))
    if footprint:
        rows = [[label, *cells(footprint, figure)] for figure, label in FOOTPRINT_ROWS.items()]
        tables.append(table(["Footprint", *FAMILIES.values()], rows))
    print(*tables, sep="\n\n")


def read(files: list[str]) -> Scenarios:
    scenarios: dict[str, dict[str, Result]] = {}
    with fileinput.input(files, encoding="utf-8-sig") as lines:
        try:
            for result in map(Result.parse, filter(str.strip, lines)):
                scenarios.setdefault(result.scenario, {})[result.proxy] = result
        except OSError as error:
            sys.exit(str(error))
        except (ValueError, KeyError, TypeError, AttributeError):
            sys.exit(f"{lines.filename()}:{lines.filelineno()}: not a line of --json output")
    return {title: list(results.values()) for title, results in scenarios.items()}


def by_scenario(scenarios: Scenarios, heading: str, figure: str, rivals: dict[str, str | None]) -> str:
    rows = []
    for title, results in scenarios.items():
        ratios = (ratio(results, figure, family) for family in rivals.values())
        rows.append([f"`{title}`", *cells(results, figure), *(f"{times:.2f}" if times else "" for times in ratios)])
    return table([heading, *FAMILIES.values(), *(f"{rival} / ours" for rival in rivals)], rows)


def cells(results: list[Result], figure: str) -> list[str]:
    """Each proxy in the better of its configurations."""

    def cell(family: str) -> str:
        if result := best(results, figure, family):
            return number(result.figures[figure])
        return "failed" if any(r.proxy.startswith(family) for r in results) else ""

    return [cell(family) for family in FAMILIES]


def table(heads: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, rule, *rows))
