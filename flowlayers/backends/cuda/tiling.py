"""How a matrix product is cut into blocks, chosen by a cost model. Nothing is timed, so results repeat bit for bit."""

from __future__ import annotations

import math
from dataclasses import dataclass

DEPTH = 8
"""How much of the sum a block holds in shared memory at a time: a slice."""

# Rough figures for recent cards, in clock cycles. They only have to rank the choices.
MULTIPLY_ADDS_PER_CYCLE = 128
LOAD_LATENCY = 400
LAUNCH_CYCLES = 4000
BYTES_PER_CYCLE_AND_SM = 12


@dataclass(frozen=True)
class Tile:
    """A block's share of the result. Each thread holds `thread_rows` by 8 sums, and a warp 8 by 4 such threads."""

    rows: int
    columns: int
    thread_rows: int
    resident: int
    """The blocks that must fit on an SM together, which limits their registers."""
    efficiency: float
    """The share of the multiply-add rate that it should reach. Small tiles load more for each product."""

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (8 * self.thread_rows)

    def suits(self, row_width: int, column_width: int) -> bool:
        """Whether it can read its two factors so many values at once, and still spend most instructions on arithmetic.

        An oblong tile must load its long side in quads. Value by value, that takes too many instructions and registers.
        The largest tile has registers only for two factors that are read alike.
        """
        if self.rows == self.columns == 128:
            return row_width == column_width
        return (self.rows <= self.columns or row_width == 4) and (self.columns <= self.rows or column_width == 4)

    def count(self, rows: int, columns: int) -> tuple[int, int]:
        """How many go down and across a result."""
        return -(-rows // self.rows), -(-columns // self.columns)


TILES = (
    Tile(128, 128, 8, 2, 0.85),
    Tile(128, 64, 8, 4, 0.8),
    Tile(64, 128, 8, 4, 0.8),
    Tile(64, 64, 4, 4, 0.7),
    Tile(64, 32, 4, 8, 0.6),
    Tile(32, 64, 4, 8, 0.6),
)


@dataclass(frozen=True)
class Sizes:
    """`stack` products, each of `rows` by `depth` with `depth` by `columns`, on a card of so many SMs."""

    stack: int
    rows: int
    columns: int
    depth: int
    multiprocessors: int

    def best_splits(self) -> int:
        """Into how many parts to cut the sum."""
        room = 2**28 // max(1, self.stack * self.rows * self.columns)
        most = max(1, min(self.depth // (8 * DEPTH), room, 1024))
        candidates = {min(most, math.ceil(1.15**power)) for power in range(51)}
        return min(sorted(candidates), key=lambda splits: self._cycles(self.best_tile(splits), splits))

    def best_tile(self, splits: int, widths: tuple[int, int] = (4, 4)) -> Tile:
        return min((tile for tile in TILES if tile.suits(*widths)), key=lambda tile: self._cycles(tile, splits))

    def _cycles(self, tile: Tile, splits: int) -> float:
        blocks = -(-self.stack * splits * math.prod(tile.count(self.rows, self.columns)) // self.multiprocessors)
        arithmetic = blocks * tile.rows * tile.columns * DEPTH / (MULTIPLY_ADDS_PER_CYCLE * tile.efficiency)
        waiting = -(-blocks // tile.resident) * LOAD_LATENCY
        slices = -(-self.depth // (splits * DEPTH))
        cycles = (slices + 2) * max(arithmetic, waiting)  # Starting and finishing each take about a slice.
        if splits > 1:  # The parts are written, and read again by the launch that adds them.
            moved = 8 * splits * self.stack * self.rows * self.columns
            cycles += LAUNCH_CYCLES + moved / (BYTES_PER_CYCLE_AND_SM * self.multiprocessors)
        return cycles
