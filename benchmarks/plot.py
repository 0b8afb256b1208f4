"""A bar chart of compare.py's results, as SVG."""

from html import escape

_COLOURS = ["#0969da", "#8c959f", "#c6cbd1"]
_LEFT, _WIDTH, _BAR = 190, 400, 16


def bar_chart(title: str, rows: dict[str, dict[str, float]]) -> str:
    """Each row's first bar is this engine's. All bars share one scale."""
    most = max(rate for rates in rows.values() for rate in rates.values())
    parts, y = [f'<text x="8" y="20" font-weight="bold">{escape(title)}</text>'], 34
    for label, rates in rows.items():
        parts.append(f'<text x="8" y="{y + 12}">{escape(label)}</text>')
        for colour, (name, rate) in zip(_COLOURS, rates.items(), strict=False):
            width = round(_WIDTH * rate / most)
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{width}" height="{_BAR - 2}" fill="{colour}"/>'
            )
            parts.append(
                f'<text x="{_LEFT + width + 5}" y="{y + 12}">{rate:.0f} {escape(name)}</text>'
            )
            y += _BAR
        y += 10
    frame = f'xmlns="http://www.w3.org/2000/svg" width="760" height="{y}"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join(
        [f'<svg {frame} font-family="sans-serif" font-size="12">', background, *parts, "</svg>\n"]
    )
