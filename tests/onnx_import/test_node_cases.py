"""The `onnx` package's own tests of each operator."""

import collections
import re
from pathlib import Path

import onnx
import pytest

from flowlayers.onnx_import.operators import OPERATORS
from tests.compiler.numpy_device import NumpyDevice
from tests.onnx_import.node_cases import APPLIES, all_cases, applying, check, nodes_of, verdicts

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "onnx.md").read_text("utf-8")
SEQUENCES = {"SequenceAt", "SplitToSequence"}
"""Their cases have sequences as inputs or outputs. test_operators.py covers them."""
SAMPLE = [
    "test_argmax_keepdims_random_select_last_index",
    "test_attention_4d_causal",
    "test_conv_with_strides_and_asymmetric_padding",
    "test_convtranspose_pads",
    "test_div_int32_trunc",
    "test_gather_elements_0",
    "test_layer_normalization_3d_axis1_epsilon",
    "test_maxpool_with_argmax_2d_precomputed_strides",
    "test_resize_upsample_scales_cubic",
    "test_slice_neg_steps",
]


@pytest.mark.parametrize("constant", [False, True], ids=["as inputs", "as constants"])
def test_every_case_that_applies_passes(constant, folder):
    failures = []
    for case in applying():
        try:
            check(case, folder, NumpyDevice(), constant)
        except Exception as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_passes_in_the_kernels(name, device, folder):
    (case,) = (case for case in applying() if case.name == name)
    check(case, folder, device)


def test_each_operator_that_we_claim_has_a_case():
    tested = {node.op_type for case in applying() for node in nodes_of(case.model.graph)}
    assert OPERATORS.keys() - tested == SEQUENCES


def test_the_docs_list_the_operators():
    section = PAGE.partition("## Operators")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| [a-z][^|]* \| ([A-Z].*) \|$", section, re.MULTILINE)
    assert sorted(name for row in rows for name in row.split(", ")) == sorted([*OPERATORS, "Constant"])


def test_the_docs_give_the_counts():
    if f"onnx {onnx.__version__}" not in PAGE:
        pytest.skip("the docs count the cases of another version of onnx")
    counts = collections.Counter(verdicts())
    assert f"{counts.pop(APPLIES):,} of the {len(all_cases()):,}" in PAGE
    assert [rule for rule, count in counts.items() if f"| {rule} | {count} |" not in PAGE] == []
