"""Matrix products and convolutions in ONNX's operators."""

from __future__ import annotations

from typing import Any

from flowlayers.interop.onnx.export.builder import Builder
from flowlayers.interop.onnx.export.formulas import product
from flowlayers.tensor.graph import Node
from flowlayers.tensor.image_ops import Convolution, TransposedConvolution, Windows
from flowlayers.tensor.ops import Contract


def write_gemm(add: Builder, op: Contract, a: str, b: str, *bias: str) -> str | None:
    """Returns None unless the operation is the product of two matrices."""
    left, right, result = op.left, op.right, op.result
    if not len(left) == len(right) == len(result) == 2 or result[0] in right or result[1] in left:
        return None
    return add("Gemm", a, b, *bias, transA=int(left[0] != result[0]), transB=int(right[1] != result[1]))


def write_contract(add: Builder, node: Node, op: Contract, a: str, b: str) -> str:
    """Writes a Gemm or a MatMul, which runtimes do much faster than an Einsum."""
    if y := write_gemm(add, op, a, b):
        return y
    left, right, result = op.left, op.right, op.result
    sizes = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape, strict=True))
    stack = [letter for letter in result if letter in left and letter in right]
    rows, columns = ([letter for letter in result if letter not in other] for other in (right, left))
    depth = [letter for letter in left if letter not in result]

    def arranged(x: str, letters: str, groups: list[list[str]]) -> str:
        """x with one axis for each group of letters."""
        x = add.transpose(x, [letters.index(letter) for group in groups for letter in group])
        is_merged = any(len(group) != 1 for group in groups)
        return add.reshape(x, [product([sizes[letter] for letter in group]) for group in groups]) if is_merged else x

    singles = [[letter] for letter in stack]
    row_groups = [[letter] for letter in rows] if rows and not stack else [rows]  # MatMul broadcasts a lone matrix.
    y = add("MatMul", arranged(a, left, [*singles, *row_groups, depth]), arranged(b, right, [*singles, depth, columns]))
    letters = stack + rows + columns
    if any(len(group) != 1 for group in (*row_groups, columns)):
        y = add.reshape(y, [sizes[letter] for letter in letters])
    return add.transpose(y, [letters.index(letter) for letter in result])


def write_convolution(add: Builder, node: Node, op: Convolution, *inputs: str) -> str:
    return add("Conv", *inputs, pads=op.windows.pad * 2, **_geometry(op.windows))


def write_transposed_convolution(
    add: Builder, node: Node, op: TransposedConvolution, x: str, weight: str, *bias: str
) -> str:
    windows, source = op.windows, node.inputs[0].shape
    # How far the result goes on past the last window. Below 0, that much is cut off.
    beyond = [op.size[k] + windows.pad[k] - (source[2 + k] - 1) * windows.stride[k] - windows.extent[k] for k in (0, 1)]
    pads, more = [*windows.pad, *(max(-each, 0) for each in beyond)], [max(each, 0) for each in beyond]
    if all(more[k] < windows.stride[k] for k in (0, 1)):
        return add("ConvTranspose", x, weight, *bias, pads=pads, output_padding=more, **_geometry(windows))
    y = add("Pad", add("ConvTranspose", x, weight, pads=pads, **_geometry(windows)), [0] * 6 + more)
    return add("Add", y, add("Unsqueeze", *bias, [1, 2])) if bias else y


def _geometry(windows: Windows) -> dict[str, Any]:
    return {
        "kernel_shape": windows.kernel,
        "strides": windows.stride,
        "dilations": windows.dilation,
        "group": windows.groups,
    }
