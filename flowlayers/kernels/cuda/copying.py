"""The kernels with which values from the host reach their place."""

from typing import Any

from flowlayers.kernels.cuda.toolkit import cuda


@cuda.jit
def widen(source: Any, target: Any) -> None:
    """Copies uint8 or float32 values into float32."""
    for index in range(cuda.grid(1), len(target), cuda.gridsize(1)):
        target[index] = source[index]


@cuda.jit
def poke(target: Any, values: Any) -> None:
    """Sets a few floats from launch arguments. Unlike a copy from pageable memory, that never waits for the GPU."""
    for index in range(len(target)):
        target[index] = values[index]
