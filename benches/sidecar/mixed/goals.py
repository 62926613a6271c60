"""The goals for mixed loads, and how Pointsman stands against the best peer in each figure."""

import math

from ..results import HIGHER_IS_BETTER, OURS, Result, best, number

GOALS = {"bulk_mbit": 0.9, "answers_per_s": 0.9, "p50_ms": 1.5}  # ours divided by the best peer's
FAILURES_NOISE = 1.03  # where overload must fail hundreds, equal proxies differ by this much
LABELS = {"bulk_mbit": "bulk", "answers_per_s": "answers", "p50_ms": "small median", "failures": "failures"}


def goal(figure: str) -> str:
    if figure in GOALS:
        return f"{'at least' if figure in HIGHER_IS_BETTER else 'at most'} {GOALS[figure]}"
    return "no more" if figure == "failures" else ""


def comparison(results: list[Result], figure: str) -> str:
    """Ours against the best peer's, marked if it misses the goal. Empty if either is unknown."""
    our_result = best(results, figure, OURS)
    peer_result = best(results, figure)
    if not (our_result and peer_result):
        return ""
    ours = our_result.figures[figure]
    theirs = peer_result.figures[figure]
    if figure == "failures":
        text = f"{number(ours)} / {number(theirs)}"
        missed = ours > theirs * FAILURES_NOISE
    else:
        times = ours / theirs if theirs else math.inf
        text = f"{times:.2f}"
        missed = times < GOALS[figure] if figure in HIGHER_IS_BETTER else times > GOALS.get(figure, math.inf)
    return f"{text} MISSED" if missed else text


def verdict(results: list[Result]) -> str:
    parts = []
    for figure, label in LABELS.items():
        if (text := comparison(results, figure)) and (peer := best(results, figure)):
            parts.append(f"{label} {text} ({peer.proxy}; goal {goal(figure)})")
    return f"{'':14}ours / best peer: {', '.join(parts)}\n" if parts else ""
