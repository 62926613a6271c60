"""A dot chart of each peer's CPU time for a request, as a multiple of ours.

It has no background, and only middle tones, so that one file reads on a light page and on a dark one.
"""

import math
from html import escape

from .results import FAMILIES, OURS, Result, ratio

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 130, 645, 84, 22
INK = "#777f89"
GRID, OUR_LINE, END = f'stroke="{INK}" opacity="0.22"', 'stroke="#1f9d55" stroke-width="2.5"', 'text-anchor="end"'
MARKS = {
    "haproxy": '<circle r="5" fill="#2f81f7"/>',
    "nginx": '<rect x="-4.5" y="-4.5" width="9" height="9" fill="#d9820b"/>',
    "envoy": '<path d="M0-6 6 0 0 6-6 0Z" fill="#b45cd6"/>',
}
TITLE = "CPU time for each request, as a multiple of Pointsman's"


def draw(scenarios: dict[str, list[Result]]) -> str:
    rows = {
        title: {family: times for family in MARKS if (times := ratio(results, "cpu_us", family))}
        for title, results in scenarios.items()
    }
    rows = {title: row for title, row in rows.items() if row}
    powers = [math.log2(times) for row in rows.values() for times in row.values()]
    low, high = math.floor(min([*powers, -1])), math.ceil(max([*powers, 1]))
    bottom = TOP + ROW * len(rows)

    def x(times: float) -> float:
        return LEFT + (math.log2(times) - low) / (high - low) * (RIGHT - LEFT)

    parts = [text(12, 18, TITLE, 'font-size="15" font-weight="600"'), text(WIDTH - 12, TOP - 12, "best peer", END)]
    parts += [line(14, 37, 14, 51, OUR_LINE), text(24, 44, FAMILIES[OURS])]
    for n, family in enumerate(MARKS):
        parts += [mark(family, 120 + n * 90, 44), text(132 + n * 90, 44, FAMILIES[family])]
    for times in (2.0**power for power in range(low, high + 1)):
        parts.append(line(x(times), TOP, x(times), bottom, OUR_LINE if times == 1 else GRID))
        parts += [text(x(times), y, f"{times:g}×", 'text-anchor="middle"') for y in (TOP - 12, bottom + 12)]
    for n, (title, row) in enumerate(rows.items()):
        y = TOP + ROW * (n + 0.5)
        parts += [text(LEFT - 14, y, title, END), line(LEFT, y, RIGHT, y, GRID)]
        parts += [mark(family, x(times), y) for family, times in row.items()]
        parts.append(text(WIDTH - 12, y, f"{min(row.values()):.2f}×", END))
    size = f'width="{WIDTH}" height="{bottom + 28}" viewBox="0 0 {WIDTH} {bottom + 28}"'
    font = f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" {font}><title>{TITLE}</title>'
    return "\n".join([head, *parts, "</svg>\n"])


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" dy="0.35em" {style}>{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f} {x2:.1f} {y2:.1f}" {style}/>'


def mark(family: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.1f} {y:.1f})">{MARKS[family]}</g>'
