"""Draws a net as boxes and arrows. A deep net is cut into parts that are shown side by side."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from flowlayers.layers import BatchNorm, Scale
from flowlayers.layers.classification import Classifier
from flowlayers.layers.loss import Loss
from flowlayers.model.net import Net
from flowlayers.report.layout import Graph, Vertex, lay_out, rows_of
from flowlayers.report.markup import Content, Markup, drawing, ellipsize, format_shape, legend, note, tag
from flowlayers.report.run import Run

_WIDTH, _HEIGHT, _PITCH, _MARGIN, _PAGE = 184, 52, 74, 4, 1120
_NAME_LETTERS, _LETTERS, _FEWEST_ROWS, _MOST_ROWS = 22, 28, 7, 14
_SHRINK = 0.8
"""A drawing may be scaled down to this share of its size, so that it fits the page."""
_KINDS = {"input": "input", "learned": "has parameters", "plain": "has none", "metric": "loss or accuracy"}


@dataclass(frozen=True)
class Box:
    """A layer and the elementwise layers that directly follow it. `layers` maps their names to their types."""

    kind: str
    layers: dict[str, str]
    shape: str
    sources: tuple[str, ...] = ()


def graph(run: Run) -> Content:
    boxes = boxes_of(run.model.net)
    parts = _parts({name: box.sources for name, box in boxes.items()})
    part_of = {name: number for number, part in enumerate(parts, 1) for name in part}
    figures = []
    for number, part in enumerate(parts, 1):
        earlier = (source for name in part for source in boxes[name].sources if part_of[source] < number)
        shown = {name: replace(boxes[name], kind="earlier", sources=()) for name in earlier}
        shown |= {name: boxes[name] for name in part}
        title = tag("h3", f"Part {number} of {len(parts)}") if len(parts) > 1 else ""
        drawn, width = _drawn(shown, part_of)
        sizes = f"flex-grow:{width:.0f};max-width:{width:.0f}px;--least:{_SHRINK * width:.0f}px"
        figures.append(tag("figure", title, drawn, style=sizes))
    text = "Shapes are those of one record. A box also holds the layers that then change its values in place."
    return note(text), legend(_KINDS), tag("div", figures, class_="parts")


def boxes_of(net: Net) -> dict[str, Box]:
    """Groups the net's layers into boxes, keyed by the name of each box's first layer."""
    shapes = net.shapes()
    boxes = {name: Box("input", {name: "Input"}, format_shape(source.shape)) for name, source in net.inputs.items()}
    box_of = {name: name for name in net.inputs}
    readers = Counter([*net.outputs, *(name for node in net.nodes for name in node.inputs)])
    for node in net.nodes:
        first, own = node.inputs[0], {node.name: type(node.layer).__name__}
        box = boxes[box_of[first]]
        kind = "learned" if node.parameters else "plain"
        if isinstance(node.layer, Loss | Classifier):
            kind = "metric"
        in_place = [shapes[name] for name in node.outputs] == [shapes[first]] and len(node.inputs) == 1
        joins = (kind == "plain" or isinstance(node.layer, BatchNorm | Scale)) and box.kind in ("learned", "plain")
        if in_place and joins and readers[first] == 1 and ":" not in first:
            name = box_of[first]
            boxes[name] = replace(box, layers=box.layers | own, kind="learned" if node.parameters else box.kind)
        else:
            name, given = node.name, dict.fromkeys(format_shape(shapes[output][1:]) for output in node.outputs)
            boxes[name] = Box(kind, own, ", ".join(given), tuple(dict.fromkeys(box_of[each] for each in node.inputs)))
        box_of |= dict.fromkeys(node.outputs, name)
    return boxes


def _parts(whole: Graph) -> list[list[str]]:
    """Cuts the graph into parts of about equal height that fill the page's width, where the fewest links cross."""
    rows = rows_of(whole)
    # A box that reads nothing stays with its first reader.
    rows |= {name: rows[name] + 1 for name, sources in whole.items() if not sources}
    depth, per_row = max(rows.values()), max(int(_PAGE // (_SHRINK * lay_out(whole, _WIDTH).width + 32)), 1)
    count = min(per_row * math.ceil(depth / _MOST_ROWS / per_row), max(depth // _FEWEST_ROWS, 1)) if per_row > 1 else 1

    def crossing(cut: int) -> int:
        return len({source for name in whole for source in whole[name] if rows[source] <= cut < rows[name]})

    reach, cuts = (depth // count - 1) // 2, []
    for even in (depth * k // count for k in range(1, count)):
        cuts.append(min((crossing(cut), abs(cut - even), cut) for cut in range(even - reach, even + reach + 1))[2])
    return [[name for name in whole if a < rows[name] <= b] for a, b in zip([0, *cuts], [*cuts, depth], strict=True)]


def _drawn(boxes: Mapping[str, Box], part_of: Mapping[str, int]) -> tuple[Markup, float]:
    """Returns the SVG of one part, and its width."""
    layout = lay_out({name: box.sources for name, box in boxes.items()}, _WIDTH)

    def corner(vertex: Vertex) -> tuple[float, float]:
        """Returns the middle of a vertex's top edge."""
        return _MARGIN + layout.centres[vertex], _MARGIN + _PITCH * vertex[1]

    def parts() -> Iterator[Markup]:
        for upper, lower in layout.links:
            (x0, y0), (x1, y1) = corner(upper), corner(lower)
            ends = layout.rows[lower[0]] == lower[1]
            # Arrows meet a box on the side that they come from, so that several stay apart.
            if layout.rows[upper[0]] == upper[1]:
                x0 += _link_offset(x1 - x0)
            y0 += _HEIGHT
            if ends:
                x1 += _link_offset(corner(upper)[0] - x1)
                y1 -= 5
            path = f"M{x0:.1f},{y0}C{x0:.1f},{(y0 + y1) / 2} {x1:.1f},{(y0 + y1) / 2} {x1:.1f},{y1}"
            yield tag("path", d=path if ends else f"{path}v{_HEIGHT}", class_="link")
            if ends:
                yield tag("path", d=f"M{x1 - 4:.1f},{y1 - 1}h8l-4,6z", class_="arrow")
        for name, box in boxes.items():
            x, y = corner((name, layout.rows[name]))
            types = f"from part {part_of[name]}" if box.kind == "earlier" else ", ".join(box.layers.values())
            inside = (
                tag("title", "\n".join([*(f"{layer}: {kind}" for layer, kind in box.layers.items()), box.shape])),
                tag("rect", width=_WIDTH, height=_HEIGHT, rx=6),
                tag("text", ellipsize(name, _NAME_LETTERS), x=8, y=16, class_="name"),
                tag("text", ellipsize(types, _LETTERS), x=8, y=30),
                tag("text", ellipsize(box.shape, _LETTERS), x=8, y=44),
            )
            yield tag("g", inside, transform=f"translate({x - _WIDTH / 2:.1f},{y})", class_=f"box {box.kind}")

    width, height = layout.width + 2 * _MARGIN, _PITCH * max(layout.rows.values()) + _HEIGHT + 2 * _MARGIN
    return drawing("the graph of the net", width, height, parts()), width


def _link_offset(distance: float) -> float:
    """Returns how far from a box's centre a link attaches, if its other end is `distance` to the right."""
    return 0.42 * _WIDTH * math.tanh(distance / _WIDTH)
