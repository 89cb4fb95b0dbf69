"""The order of the passes that follow `differentiate`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from flowlayers.compiler.allocate import Allocation, allocate
from flowlayers.compiler.decompose import decompose
from flowlayers.compiler.device import Device
from flowlayers.compiler.fold import fold
from flowlayers.compiler.fuse import fuse
from flowlayers.compiler.layouts import choose_layouts
from flowlayers.compiler.lower import lower
from flowlayers.compiler.views import View
from flowlayers.tensor.graph import Graph

PASSES = ("fold", "decompose", "fuse", "layouts", "lower", "allocate")


def run_passes(
    graph: Graph, device: Device, fixed: Collection[View] = (), folds: bool = True, chains: bool = True
) -> Iterator[Any]:
    """The result of each of the PASSES in turn. Work on the `fixed` arrays alone is set apart, to be done once.

    A graph that has no layers can do without the pass that `folds`, so that its formulas do not depend on constants.
    """
    yield (graph := fold(graph) if folds else graph)
    yield (graph := decompose(graph, device, weights_are_fixed=bool(fixed)))
    yield (graph := fuse(graph))
    yield (graph := choose_layouts(graph, device))
    yield (program := lower(graph, device, weights_are_fixed=bool(fixed)))
    yield allocate(program, fixed, chains)


def compile_graph(
    graph: Graph, device: Device, fixed: Collection[View] = (), folds: bool = True, chains: bool = True
) -> Allocation:
    *_, allocation = run_passes(graph, device, fixed, folds, chains)
    return allocation
