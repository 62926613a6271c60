"""What `compare` and `footprint` share: their flags, and rounds in which the proxies take turns."""

import argparse
import signal
import statistics
import sys
from collections.abc import Callable

from .measure import FAILURES, Figures
from .proxies import PROXIES, Proxy
from .results import Result


def parser(description: str | None, *, rounds: int, seconds: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--proxies", type=proxy_names, default=list(PROXIES), help=",".join(PROXIES))
    flags.add_argument("--rounds", type=positive, default=rounds, help="figures are medians (default: %(default)s)")
    flags.add_argument("--seconds", type=positive, default=seconds, help="of each measurement (default: %(default)s)")
    flags.add_argument("--json", action="store_true", help="print a line for each result, for benches/report")
    return flags


def proxy_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(PROXIES):
        raise argparse.ArgumentTypeError(f"no proxy is named {', '.join(unknown)}")
    return text.split(",")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def take_turns(title: str, names: list[str], rounds: int, measure: Callable[[Proxy], Figures]) -> list[Result]:
    """A proxy that fails in any round gets no figures."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for name in names * rounds:
        try:
            if name in runs:
                runs[name].append(measure(PROXIES[name]))
        except FAILURES as failure:
            print(f"{title} {name}: {failure}", file=sys.stderr)
            del runs[name]
    return [Result(title, name, medians(runs[name]) if name in runs else {}) for name in names]


def medians(runs: list[Figures]) -> Figures:
    """Failures are those of the worst round, since a median would hide a rare one."""
    figures = {key: round(statistics.median(run[key] for run in runs), 3) for key in runs[0]}
    if "failures" in figures:
        figures["failures"] = max(run["failures"] for run in runs)
    return figures
