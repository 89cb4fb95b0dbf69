"""Places the boxes of an acyclic graph in rows, after Sugiyama: rank them, order each row, then straighten."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Graph = Mapping[str, Sequence[str]]
"""The boxes that each box reads. A box comes after all that it reads."""
Spot = tuple[str, int]
"""A box in its own row, or in a lower row the lane in which its output passes by."""

_GAP, _SWEEPS = 16, 8
_YIELDING = 0.001
"""A box off the longest paths weighs this much, and a lane its square, so that a net's main line stays straight."""


@dataclass(frozen=True)
class Layout:
    """`centres` has each spot's distance from the left. Each of `links` joins a spot to one in the next row."""

    rows: dict[str, int]
    centres: dict[Spot, float]
    links: list[tuple[Spot, Spot]]
    width: float


def ranks(graph: Graph) -> dict[str, int]:
    """Each box's row: under all that it reads, or if it reads nothing, just above its first reader."""
    rows = _depths(graph)
    for name in (name for name, sources in graph.items() if not sources):
        rows[name] = min((rows[reader] - 1 for reader in graph if name in graph[reader]), default=0)
    return rows


def lay_out(graph: Graph, box_width: float) -> Layout:
    rows, links = ranks(graph), dict[tuple[Spot, Spot], None]()
    for name, sources in graph.items():
        for source in sources:
            route = [*((source, row) for row in range(rows[source], rows[name])), (name, rows[name])]
            links |= dict.fromkeys(itertools.pairwise(route))
    spots = dict.fromkeys([*rows.items(), *itertools.chain(*links)])
    widths = {spot: box_width if rows[spot[0]] == spot[1] else 0 for spot in spots}
    main = _on_longest_paths(graph)
    weights = {spot: _YIELDING ** (spot[0] not in main if width else 2) for spot, width in widths.items()}
    levels: list[list[Spot]] = [[] for _ in range(max(rows.values()) + 1)]
    above, below = ({spot: list[Spot]() for spot in spots} for _ in range(2))
    for spot in sorted(spots, key=lambda spot: -weights[spot]):
        levels[spot[1]].append(spot)
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)

    centres = {spot: place * (box_width + _GAP) for level in levels for place, spot in enumerate(level)}
    for sweep in range(2 * _SWEEPS + 1):
        neighbours, order = (below, levels[::-1]) if sweep % 2 else (above, levels)
        for level in order:
            wanted = {}
            for spot in level:
                # A spot with nothing on that side follows its other side, so that no label is left behind.
                near = neighbours[spot] or above[spot] + below[spot] or [spot]
                wanted[spot] = fmean([centres[each] for each in near], [weights[each] for each in near])
            if sweep < _SWEEPS:
                level.sort(key=lambda spot: round(wanted[spot]))
            pulls = [weights[spot] * (1 if neighbours[spot] else _YIELDING) for spot in level]
            centres |= zip(level, _spaced([wanted[s] for s in level], [widths[s] for s in level], pulls), strict=True)
    left = min(centres[spot] - widths[spot] / 2 for spot in spots)
    right = max(centres[spot] + widths[spot] / 2 for spot in spots)
    return Layout(rows, {spot: centre - left for spot, centre in centres.items()}, list(links), right - left)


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
    """The centres nearest to those `wanted`, by weighted squares, that keep their order and do not overlap.

    Less the room that those before it need, each must be no lower than the last: isotonic regression, by pooling.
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
