"""Lays out an acyclic graph by Sugiyama's method: assign rows, order each row, then straighten the links."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Graph = Mapping[str, Sequence[str]]
"""Maps each box to the boxes that it reads, in topological order."""
Vertex = tuple[str, int]
"""A name and a row: a box in its own row, or a dummy vertex where the box's output passes through a lower row."""

_GAP, _SWEEPS = 16, 8
_SIDE_WEIGHT = 0.001
"""The weight of a box off the longest paths. A dummy vertex weighs its square. This keeps the main path straight."""


@dataclass(frozen=True)
class Layout:
    """`centres` has each vertex's distance from the left. Each of `links` joins a vertex to one in the next row."""

    rows: dict[str, int]
    centres: dict[Vertex, float]
    links: list[tuple[Vertex, Vertex]]
    width: float


def rows_of(graph: Graph) -> dict[str, int]:
    """Returns each box's row. It is below all the boxes that it reads, and an input is just above its first reader."""
    rows = _depths(graph)
    for name in (name for name, sources in graph.items() if not sources):
        rows[name] = min((rows[reader] - 1 for reader in graph if name in graph[reader]), default=0)
    return rows


def lay_out(graph: Graph, box_width: float) -> Layout:
    rows, links = rows_of(graph), dict[tuple[Vertex, Vertex], None]()
    for name, sources in graph.items():
        for source in sources:
            route = [*((source, row) for row in range(rows[source], rows[name])), (name, rows[name])]
            links |= dict.fromkeys(itertools.pairwise(route))
    vertices = dict.fromkeys([*rows.items(), *itertools.chain(*links)])
    widths = {vertex: box_width if rows[vertex[0]] == vertex[1] else 0 for vertex in vertices}
    main = _on_longest_paths(graph)
    box_weights = {name: 1.0 if name in main else _SIDE_WEIGHT for name in graph}
    weights = {vertex: box_weights[vertex[0]] if width else _SIDE_WEIGHT**2 for vertex, width in widths.items()}
    levels: list[list[Vertex]] = [[] for _ in range(max(rows.values()) + 1)]
    above, below = ({vertex: list[Vertex]() for vertex in vertices} for _ in range(2))
    for vertex in sorted(vertices, key=lambda vertex: -weights[vertex]):
        levels[vertex[1]].append(vertex)
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)

    centres = {vertex: place * (box_width + _GAP) for level in levels for place, vertex in enumerate(level)}
    for sweep in range(2 * _SWEEPS + 1):
        neighbours, order = (below, levels[::-1]) if sweep % 2 else (above, levels)
        for level in order:
            wanted = {}
            for vertex in level:
                # A vertex with no neighbour on this side follows those on the other, as an input of labels must.
                near = neighbours[vertex] or above[vertex] + below[vertex] or [vertex]
                wanted[vertex] = fmean([centres[each] for each in near], [weights[each] for each in near])
            if sweep < _SWEEPS:
                level.sort(key=lambda vertex: round(wanted[vertex]))
            pulls = [weights[vertex] * (1 if neighbours[vertex] else _SIDE_WEIGHT) for vertex in level]
            centres |= zip(level, _spaced([wanted[s] for s in level], [widths[s] for s in level], pulls), strict=True)
    left = min(centres[vertex] - widths[vertex] / 2 for vertex in vertices)
    right = max(centres[vertex] + widths[vertex] / 2 for vertex in vertices)
    return Layout(rows, {vertex: centre - left for vertex, centre in centres.items()}, list(links), right - left)


def _depths(graph: Graph) -> dict[str, int]:
    depths: dict[str, int] = {}
    for name, sources in graph.items():
        depths[name] = max((depths[source] + 1 for source in sources), default=0)
    return depths


def _on_longest_paths(graph: Graph) -> set[str]:
    depths = _depths(graph)
    deepest = max(depths.values())
    found = {name for name in graph if depths[name] == deepest}
    for name in reversed(list(graph)):
        if name in found:
            found.update(source for source in graph[name] if depths[source] == depths[name] - 1)
    return found


def _spaced(wanted: Sequence[float], widths: Sequence[float], weights: Sequence[float]) -> list[float]:
    """Returns the centres nearest to `wanted`, by weighted least squares, that keep their order and do not overlap.

    With each box's least offset from the first subtracted, the centres must not decrease. That is isotonic regression,
    which is solved by pooling adjacent violators.
    """
    offsets = [0.0, *itertools.accumulate((a + b) / 2 + _GAP for a, b in itertools.pairwise(widths))]
    pools: list[tuple[float, float, int]] = []
    for centre, offset, weight in zip(wanted, offsets, weights, strict=True):
        mean, count = centre - offset, 1
        while pools and pools[-1][0] > mean:
            other, mass, members = pools.pop()
            mean, weight, count = fmean([mean, other], [weight, mass]), weight + mass, count + members
        pools.append((mean, weight, count))
    means = (mean for mean, _, count in pools for _ in range(count))
    return [mean + offset for mean, offset in zip(means, offsets, strict=True)]
