"""An outline as one HTML page with no scripts or links: the flow of arrays between kernels."""

from __future__ import annotations

import html
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER
from tarry.runtime.outline import Outline, bytes_moved, sources_of
from tarry.runtime.wording import Wording, actions, in_bytes, title

# Beyond this a drawing helps nobody. The table below it still has every kernel.
MOST_DRAWN = 200
# In pixels, for a monospaced font of 12.
_CHARACTER, _LINE, _PADDING, _GAP, _RISE = 7.3, 17, 9, 22, 46
_COLUMNS = 52

# Every rule is scoped, since a notebook puts this inside its own page.
_STYLE = """
.tarry { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; padding: 16px }
.tarry h1 { font-size: 17px; margin: 0 0 12px }
.tarry figure { margin: 0 0 16px; overflow-x: auto }
.tarry svg { font: 12px ui-monospace, "DejaVu Sans Mono", monospace; max-width: none }
.tarry text { fill: #1c2430; white-space: pre }
.tarry .title { font-weight: bold }
.tarry .note { fill: #566173 }
.tarry .edge { fill: none; stroke: #8792a5; stroke-width: 1.3 }
.tarry .tip { fill: #8792a5 }
.tarry .kernel { fill: #eaf1fe; stroke: #4a76c9 }
.tarry .host { fill: #fdf3e1; stroke: #c08a2a }
.tarry .input { fill: #f3f4f6; stroke: #9aa3b2 }
.tarry .output { fill: #e7f6ec; stroke: #3d9660 }
.tarry table { border-collapse: collapse }
.tarry tbody { border-top: 1px solid #d9dde4 }
.tarry tbody tr { background: none }
.tarry th, .tarry td { text-align: left; vertical-align: top; padding: 1px 16px 1px 0 }
.tarry td { color: #566173 }
.tarry td:last-child { color: inherit; font: 13px/1.55 ui-monospace, monospace }
"""


@dataclass(eq=False)
class _Box:
    """Something drawn. One with no lines is a point that a long edge passes through."""

    kind: str
    lines: list[tuple[str, str]]
    """Each with its class."""
    parents: list[_Box] = field(default_factory=list)
    row: int = 0
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        longest = max((len(text) for _, text in self.lines), default=None)
        return 0 if longest is None else longest * _CHARACTER + 2 * _PADDING

    @property
    def height(self) -> float:
        return len(self.lines) * _LINE + _PADDING if self.lines else 0


def page(outline: Outline, wording: Wording, names: Mapping[int, str]) -> str:
    """`names` has the user's names for the outputs, by position. The result is ASCII."""
    summary = html.escape(wording.summary(outline))
    bodies = []
    for number, kernel in enumerate(outline.kernels):
        facts = wording.facts(kernel)
        rows = [f"<td>{label}</td><td>{html.escape(text)}</td>" for label, text in facts]
        head = f'<th rowspan="{len(rows)}">{title(number, kernel)}</th>'
        bodies.append(f"<tbody><tr>{head}{'</tr><tr>'.join(rows)}</tr></tbody>")
    if len(outline.kernels) <= MOST_DRAWN:
        figure = "".join(_drawing(_boxes(outline, wording, names)))
    else:
        figure = f"A program of more than {MOST_DRAWN} kernels is not drawn."
    text = (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{summary}</title>'
        f'<style>{_STYLE}</style></head>\n<body><div class="tarry"><h1>{summary}</h1>\n'
        f"<figure>{figure}</figure>\n<table>{''.join(bodies)}</table></div></body></html>\n"
    )
    return text.encode("ascii", "xmlcharrefreplace").decode()


def _boxes(outline: Outline, wording: Wording, names: Mapping[int, str]) -> list[_Box]:
    """Parents come before their children."""
    boxes: list[_Box] = []
    makers: defaultdict[Hashable, list[_Box]] = defaultdict(list)

    def add(kind: str, lines: list[tuple[str, str]], arrays: list[Hashable]) -> _Box:
        for array in arrays:
            if isinstance(array, Node) and array.primitive is PARAMETER and not makers[array]:
                makers[array].append(_Box("input", [("", wording.node(array))]))
                boxes.append(makers[array][0])
        parents = list(dict.fromkeys(box for array in arrays for box in makers[array]))
        row = max((parent.row + 1 for parent in parents), default=1)
        boxes.append(_Box(kind, [(style, _cut(text)) for style, text in lines], parents, row))
        return boxes[-1]

    for number, kernel in enumerate(outline.kernels):
        sources = sources_of(kernel)
        lines = [("title", f"{title(number, kernel)}: {in_bytes(bytes_moved(kernel, {}))}")]
        lines += [("", text) for text in textwrap.wrap(actions(kernel), _COLUMNS, max_lines=3)]
        lines += [("note", f"{source}  {source.text.strip()}") for source in sources[:4]]
        lines += [("note", f"and {len(sources) - 4} more")] * (len(sources) > 4)
        lines.append(("", "\N{RIGHTWARDS ARROW} " + ", ".join(map(wording.array, kernel.writes))))
        kind = "host" if kernel.code is None else "kernel"
        box = add(kind, lines, [use.array for use in kernel.reads])
        for use in kernel.writes:
            makers[use.array].append(box)
    for position, array in enumerate(outline.outputs):
        add("output", [("title", names.get(position, "kept for later"))], [array])
    return boxes


def _cut(text: str) -> str:
    return text if len(text) <= _COLUMNS else text[: _COLUMNS - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _rows(boxes: list[_Box]) -> list[list[_Box]]:
    """Layers in which every edge goes down by one. It adds the points that this takes."""
    # An input goes just above the highest box that uses it.
    for box in sorted(boxes, key=lambda box: -box.row):
        for parent in box.parents:
            if parent.kind == "input":
                parent.row = box.row - 1
    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    points: dict[tuple[_Box, int], _Box] = {}
    for box in boxes:
        rows[box.row].append(box)
        for position, parent in enumerate(box.parents):
            for row in range(parent.row + 1, box.row):
                if (parent, row) not in points:
                    points[parent, row] = _Box("point", [], [box.parents[position]], row)
                    rows[row].append(points[parent, row])
                box.parents[position] = points[parent, row]
    return [rows[row] for row in sorted(rows)]


def _drawing(boxes: list[_Box]) -> Iterator[str]:
    rows = _rows(boxes)
    spans = [sum(box.width + _GAP for box in row) for row in rows]
    width, top = max(spans, default=0), 2.0
    bottoms: dict[_Box, float] = {}
    for row, span in zip(rows, spans):
        # Each box goes near those that feed it, which undoes most crossings.
        row.sort(key=lambda box: sum(p.x for p in box.parents) / len(box.parents or [0]) or width)
        left, tallest = (width - span + _GAP) / 2, max(box.height for box in row)
        for box in row:
            box.x, box.y, bottoms[box] = left + box.width / 2, top, top + tallest
            left += box.width + _GAP
        top += tallest + _RISE
    yield f'<svg width="{width:.0f}" height="{max(top - _RISE + 2, 0):.0f}" role="img">'
    for box in bottoms:
        for number, parent in enumerate(sorted(box.parents, key=lambda parent: parent.x), 1):
            x = box.x + box.width * (number / (len(box.parents) + 1) - 0.5)
            bend = box.y - _RISE / 2
            yield (
                f'<path class="edge" d="M{parent.x:.0f} {parent.y + parent.height:.0f}'
                f"V{bottoms[parent]:.0f}C{parent.x:.0f} {bend:.0f} {x:.0f} {bend:.0f} {x:.0f} "
                f'{box.y - 6:.0f}v6"/>'
            )
            if box.lines:
                yield f'<path class="tip" d="M{x:.0f} {box.y:.0f}l-4 -7h8z"/>'
        if box.lines:
            left = box.x - box.width / 2
            yield (
                f'<rect class="{box.kind}" x="{left:.0f}" y="{box.y:.0f}" rx="6" '
                f'width="{box.width:.0f}" height="{box.height:.0f}"/>'
            )
            for number, (style, text) in enumerate(box.lines, 1):
                place = f'x="{left + _PADDING:.0f}" y="{box.y + number * _LINE:.0f}"'
                yield f'<text class="{style}" {place}>{html.escape(text)}</text>'
    yield "</svg>"
