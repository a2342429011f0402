"""Grouped bars, as SVG."""

from html import escape

COLOURS = ["#c2410c", "#0f766e", "#94a3b8"]
LABELS_WIDTH = 160
PANEL_WIDTH = 350
LONGEST_BAR = 290
BAR_HEIGHT = 10
TOP = 62


def bars(series: list[str], panels: dict[str, dict[str, list[float]]], unit: str) -> str:
    """Panels stand side by side, each on a scale of its own. Values are shown in thousands."""
    rows = list(next(iter(panels.values())))
    row_height = (len(series) + 1) * BAR_HEIGHT
    width, height = LABELS_WIDTH + PANEL_WIDTH * len(panels), TOP + row_height * len(rows)
    parts = [_box(0, 0, width, height, "white")]
    for n, name in enumerate(series):
        left = LABELS_WIDTH + 150 * n
        parts += [_box(left, 10, 12, 12, COLOURS[n]), _text(left + 17, 21, name)]
    for n, row in enumerate(rows):
        parts.append(_text(8, TOP + row_height * n + 19, row))
    for column, (title, values) in enumerate(panels.items()):
        left = LABELS_WIDTH + PANEL_WIDTH * column
        parts.append(_text(left, TOP - 12, f"{title}: {unit}"))
        scale = LONGEST_BAR / max(max(each) for each in values.values())
        for n, row in enumerate(rows):
            for place, value in enumerate(values[row]):
                top = TOP + row_height * n + BAR_HEIGHT * place
                parts.append(_box(left, top, value * scale, BAR_HEIGHT - 1, COLOURS[place]))
                parts.append(_text(left + value * scale + 4, top + 8, f"{value / 1000:.0f}", 9))
    size = f'width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, size: int = 11) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}">{escape(text)}</text>'
