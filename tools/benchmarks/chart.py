"""Draws docs/headline.svg: `tools/bench images --json | python3 tools/benchmarks/chart.py`."""

import json
import sys
from typing import Any

WAYS = {
    "share": "The share itself",
    "stage": "Copy to the local disk first",
    "rclone": "rclone mount",
    "stoker": "Stoker",
    "local": "Data already local",
}
PANELS = {"first_s": "First epoch, cold", "next_job_s": "First epoch of the next job"}
LABEL, PANEL, BAR, ROW, TOP = 190, 290, 225, 26, 62


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def draw(report: dict[str, Any]) -> str:
    figures = {way: report["medians"][way] for way in WAYS if way in report["medians"]}
    longest = max(each[figure] for each in figures.values() for figure in PANELS)
    width, height = LABEL + PANEL * len(PANELS), TOP + ROW * len(figures) + 10
    bold = 'font-weight="bold"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(
            10,
            20,
            f"Seconds to read {report['bytes'] / 1e6:.0f} MB of shuffled images from a simulated share",
            bold,
        ),
    ]
    parts += [text(LABEL + column * PANEL, TOP - 12, title) for column, title in enumerate(PANELS.values())]
    for row, (way, seconds) in enumerate(figures.items()):
        y = TOP + row * ROW
        style, colour = (bold, "#d9480f") if way == "stoker" else ("", "#8d99a6")
        parts.append(text(10, y + 14, WAYS[way], style))
        for column, figure in enumerate(PANELS):
            x, length = LABEL + column * PANEL, BAR * seconds[figure] / longest
            parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>')
            parts.append(text(x + length + 6, y + 14, f"{seconds[figure]:.2f}", style))
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.load(sys.stdin)))
