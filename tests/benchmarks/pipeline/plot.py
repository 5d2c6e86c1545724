"""A figure beside its baseline, as a line of text and as a pair of bars."""

from dataclasses import dataclass
from html import escape

WIDTH, ROW, LEFT, BAR = 720, 64, 140, 480


def rounded(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


@dataclass
class Comparison:
    measure: str
    ours: float
    baseline: str
    theirs: float

    def __str__(self):
        both = f"{rounded(self.ours)}; {self.baseline}: {rounded(self.theirs)}"
        return f"{self.measure}: {both} ({self.ours / self.theirs:.2f}x)"


def draw(comparisons, path):
    shapes = []
    for row, one in enumerate(comparisons):
        top, most = 24 + row * ROW, max(one.ours, one.theirs)
        shapes.append(f'<text x="12" y="{top}" font-weight="600">{escape(one.measure)}</text>')
        bars = (("tokentape", one.ours, "#2563eb"), (one.baseline, one.theirs, "#9ca3af"))
        for line, (name, value, colour) in enumerate(bars):
            y, width = top + 18 + 17 * line, BAR * value / most
            shapes += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{y - 11}" width="{width:.0f}" height="13" fill="{colour}"/>',
                f'<text x="{LEFT + width + 6:.0f}" y="{y}">{rounded(value)}</text>',
            ]
    size = f'width="{WIDTH}" height="{len(comparisons) * ROW + 12}"'
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
