from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlayers.layers.layer import REGISTRY
from flowlayers.testing import check_layer
from tests.layers import caffe_cases, caffe_references, cases, references

CASES, REFERENCES = cases.CASES | caffe_cases.CASES, references.REFERENCES | caffe_references.REFERENCES
BUILT_IN = sorted(name for name, kind in REGISTRY.items() if kind.__module__.startswith("flowlayers."))
WITH_MANY_SETTINGS = {"Convolution", "Deconvolution", "InnerProduct", "Pooling", "SoftmaxLoss", "BatchNorm", "LRN"}
WITHOUT_CURVATURE = {"Attention"}
WITH_FEW_SETTINGS = {*caffe_cases.CASES, "DropPath", "Embedding", "HardSigmoid", "HardSwish", "Prepend", "SiLU"}
WITH_FEW_SETTINGS |= {"Mirror", "StandardisedLoss"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_values_gradients_and_curvature_match_the_reference_on_both_back_ends(name):
    @settings(max_examples=14 if name in WITH_MANY_SETTINGS else 4 if name in WITH_FEW_SETTINGS else 7)
    @given(CASES[name], st.integers(0, 99))
    def check(case, seed):
        layer, inputs, options = case
        report = check_layer(layer, *inputs, reference=partial(REFERENCES[name], layer), seed=seed, **options)
        assert report.skipped.keys() == ({"curvature"} if name in WITHOUT_CURVATURE else set())

    check()
