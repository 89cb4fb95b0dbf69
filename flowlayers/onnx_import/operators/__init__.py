"""ONNX's operators, each as a small function on tensors. Importing a family's file enters it in the table."""

from flowlayers.onnx_import.operators import (  # noqa: F401
    constants,
    elementwise,
    indexing,
    normalization,
    products,
    reductions,
    resize,
    shaping,
    windows,
)
from flowlayers.onnx_import.operators.table import NEWEST_OPSET, OPERATORS, Context, Operator, operator_for

__all__ = ["NEWEST_OPSET", "OPERATORS", "Context", "Operator", "operator_for"]
