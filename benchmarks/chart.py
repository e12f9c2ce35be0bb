"""Bar charts as SVG, side by side."""

from collections.abc import Mapping
from html import escape

PANEL, LABELS, BARS, ROW = 430, 150, 220, 26


def bar_charts(panels: Mapping[str, Mapping[str, float]]) -> str:
    """A panel per title, with a bar per name. Lockstep's bars stand out."""
    width, height = PANEL * len(panels), ROW * (2 + max(map(len, panels.values())))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for column, (title, bars) in enumerate(panels.items()):
        left = column * PANEL + LABELS
        parts.append(f'<text x="{left}" y="20" font-weight="bold">{escape(title)}</text>')
        for row, (name, value) in enumerate(bars.items()):
            top, length = 34 + row * ROW, round(BARS * value / max(bars.values()))
            colour = "#1f6feb" if name.startswith("Lockstep") else "#9aa4af"
            figure = f"{value:.2f}" if value < 100 else f"{value:,.0f}"
            parts += [
                f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{left}" y="{top}" width="{length}" height="18" fill="{colour}"/>',
                f'<text x="{left + length + 6}" y="{top + 14}">{figure}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])
