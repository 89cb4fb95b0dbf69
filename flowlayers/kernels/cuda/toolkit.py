"""The one place that imports Numba's CUDA target, and that knows whether it is the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import config, cuda, float32

from flowlayers.kernels.formula import Formula
from flowlayers.kernels.lowering import Lowering

__all__ = ["FLOAT32", "SIMULATED", "cuda", "device_function"]

SIMULATED = bool(config.ENABLE_CUDASIM)
FLOAT32 = float32


def device_function(formula: Formula) -> Callable[[Any, Any], None]:
    """`evaluate(arguments, results)` on two local float32 arrays, for a kernel to call."""
    if SIMULATED:

        def interpret(arguments: Any, results: Any) -> None:
            results[:] = formula.interpret(arguments)

        return interpret

    from numba.cuda import types
    from numba.cuda.extending import intrinsic

    @intrinsic
    def evaluate(_: Any, arguments: Any, results: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arrays: Any) -> None:
            source, target = (
                context.make_array(kind)(context, builder, array).data
                for kind, array in zip(signature.args, arrays, strict=True)
            )
            index = context.get_value_type(types.int32)
            values = [builder.load(builder.gep(source, [index(k)])) for k in range(formula.inputs + formula.constants)]
            for k, value in enumerate(Lowering(builder, None).formula(formula, values)):
                builder.store(value, builder.gep(target, [index(k)]))

        return types.void(arguments, results), emit

    return evaluate
