"""Chain: a task runs all the launches for one tile, with their pointers moved to that tile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from flowlayers.backends.cpu.compiling import native
from flowlayers.backends.cpu.launch import At, Launch, advanced, call
from flowlayers.compiler.kernels import Chain, Operation

HEADER = 6
"""The words of a chain's launch that come before the addresses of its buffers."""


def launch_chain(chain: Chain, launch_alone: Callable[[Operation | Chain], Launch]) -> Launch:
    """`launch_alone` prepares an operation for one thread."""
    numbers, worker_bytes = {chain.workspace: HEADER}, 4 * chain.workspace.size // chain.workers
    launches, table, moves, starts = list[Launch](), [], list[tuple[int, int, int, int]](), [0]
    for tile in chain.bodies:
        for launch in map(launch_alone, tile.operations):
            first_move = len(moves)
            for word, stand_in in launch.buffers.items():
                if stand_in in tile.private:
                    launch.words[word] += 4 * tile.private[stand_in]
                    moves.append((word, HEADER, 0, worker_bytes))
                else:
                    buffer, step = tile.moving[stand_in]
                    moves.append((word, numbers.setdefault(buffer, HEADER + len(numbers)), 4 * step, 0))
            words = launch.words
            table.append((launch.function, launch.tasks, words.ctypes.data, len(words), first_move, len(moves)))
            launches.append(launch)
        starts.append(len(launches))
    room = 8 * -(-max(len(launch.words) for launch in launches) // 8)
    tables = (np.array(rows, np.int64) for rows in (starts, table, moves))
    arguments = (chain.units, chain.tiles, room, *tables, *map(At, numbers))
    cost = chain.tiles * sum(launch.cost for launch in launches) / len(chain.bodies)
    scratch = 2 * room + max(launch.scratch for launch in launches)
    result = Launch(_kernel().address, chain.tiles, cost, arguments, scratch)
    result.kept += launches
    return result


@functools.cache
def _kernel() -> Any:
    return native(_run_tile, types.void(types.int64, types.int64, *[types.CPointer(types.int64)] * 2))


def _run_tile(task: int, worker: int, scratch: Any, words: Any) -> None:
    """Each launch's words are copied to the start of the scratch memory, and moved there."""
    units, tiles, room = words[0], words[1], words[2]
    starts, table, moves = _words_at(words[3]), _words_at(words[4]), _words_at(words[5])
    first = units * task // tiles
    body = units * (task + 1) // tiles - first - units // tiles
    for launch in range(starts[body], starts[body + 1]):
        row = advanced(table, 6 * launch)
        own = _words_at(row[2])
        for word in range(row[3]):
            scratch[word] = own[word]
        for number in range(row[4], row[5]):
            move = advanced(moves, 4 * number)
            scratch[move[0]] += words[move[1]] + first * move[2] + worker * move[3]
        for inner in range(row[1]):
            call(row[0], (inner, 0, advanced(scratch, room), scratch))


@intrinsic
def _words_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int64)(types.int64), emit
