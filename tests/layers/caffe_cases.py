"""Strategies for the layers that only nets from Caffe use."""

import numpy as np
from hypothesis import strategies as st

from flowlayers.layers import detection, from_caffe
from flowlayers.testing import arrays, shapes
from tests.layers.caffe_references import pooling_mask
from tests.layers.cases import ANY, either, pairs, simple

LARGER = shapes(4, min_side=3, max_side=6, max_channels=5)


@st.composite
def interp(draw):
    x, trim = draw(arrays(LARGER)), draw(pairs(0, 1))
    way = draw(either([{"zoom": 2}, {"shrink": 2, "zoom": 3}, {"size": (2, 7)}, {}]))
    return from_caffe.Interp(**way, trim=trim), (x,) if way else (x, draw(arrays((len(x), 1, 4, 3)))), {}


@st.composite
def unpool(draw):
    like, kernel = draw(arrays(LARGER)), draw(pairs(2, 3))
    mask = pooling_mask(from_caffe.PoolingMask("max", kernel), like)
    return from_caffe.Unpool(kernel), (draw(arrays(mask.shape)), mask, like), {}


@st.composite
def prior_box(draw):
    layer = detection.PriorBox(
        ((3, 3), (2.5, 7)),
        (0.1, 0.2, 0.3, 0.4),
        clip=draw(st.booleans()),
        image_size=draw(either([None, (20, 30)])),
        step=draw(either([None, (4, 3)])),
        offset=draw(either([0.5, 0])),
    )
    return layer, (draw(arrays((2, 1, *draw(pairs(1, 3))))), draw(arrays((2, 1, 8, 9)))), {}


def detector_inputs(layer, seed, count=12):
    """Offsets, scores and priors, for boxes of which many overlap."""
    random = np.random.default_rng(seed)
    corners = random.uniform(-0.1, 0.3, (count, 2))
    priors = [
        np.hstack([corners, corners + random.uniform(0.4, 0.8, (count, 2))]),
        random.uniform(0.1, 0.2, (count, 4)),
    ]
    offsets = random.uniform(-1, 1, (2, count * 4 * (1 if layer.shared_boxes else layer.classes)))
    return offsets, random.random((2, count * layer.classes)), np.reshape([priors] * 2, (2, 2, -1))


@st.composite
def detection_output(draw):
    layer = detection.DetectionOutput(3, coding="center_size", threshold=0.2, keep=draw(either([6, None])))
    return layer, detector_inputs(layer, draw(st.integers(0, 9))), {"constant": [0, 1, 2]}


CASES = {
    "CaffeArgMax": simple(
        from_caffe.CaffeArgMax,
        LARGER,
        options={"constant": [0]},
        axis=either([None, 2, -1]),
        top_k=st.integers(1, 3),
        values=st.booleans(),
    ),
    "DetectionOutput": detection_output(),
    "Interp": interp(),
    "Normalize": simple(from_caffe.Normalize, ANY, record=st.booleans(), shared=st.booleans(), epsilon=st.just(0.1)),
    "PoolingMask": simple(
        from_caffe.PoolingMask, LARGER, kind=st.just("max"), kernel=pairs(2, 3), rounding=st.just("ceil")
    ),
    "PriorBox": prior_box(),
    "ShuffleChannel": simple(from_caffe.ShuffleChannel, either([(2, 6, 2, 3), (3, 12)]), groups=either([2, 3])),
    "Unpool": unpool(),
}
