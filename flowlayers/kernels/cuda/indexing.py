"""Index arithmetic for kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowlayers.kernels.cuda.toolkit import cuda


@cuda.jit(device=True)
def divide(a: int, b: int) -> tuple[Any, Any]:
    """divmod in 32 unsigned bits, which takes a GPU far fewer instructions than Python's signed 64."""
    quotient = np.int64(np.uint32(a) // np.uint32(b))
    return quotient, a - quotient * b
