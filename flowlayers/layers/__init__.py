"""The layers of a net, and the bases for writing one's own."""

from flowlayers.layers import detection, for_tasks, from_caffe  # noqa: F401  # Model files can hold their layers.
from flowlayers.layers.activations import (
    GELU,
    Binarize,
    Clip,
    Dropout,
    DropPath,
    HardSigmoid,
    HardSwish,
    Power,
    RangeLookup,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
    Threshold,
)
from flowlayers.layers.argmax import ArgMax
from flowlayers.layers.arithmetic import Add, Maximum, Multiply, Subtract
from flowlayers.layers.attention import Attention
from flowlayers.layers.batch_norm import BatchNorm
from flowlayers.layers.channelwise import Bias, PReLU, Scale
from flowlayers.layers.classification import Accuracy, SoftmaxLoss
from flowlayers.layers.convolution import Convolution, Deconvolution, LocallyConnected
from flowlayers.layers.dice import DiceLoss
from flowlayers.layers.elementwise import Elementwise
from flowlayers.layers.embeddings import Embedding, Prepend
from flowlayers.layers.features import FeatureMemory, FeatureSum
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.linear import InnerProduct, MatMul
from flowlayers.layers.loss import Loss
from flowlayers.layers.losses import (
    ContrastiveLoss,
    EuclideanLoss,
    FocalLoss,
    HuberLoss,
    SigmoidCrossEntropyLoss,
    SumLoss,
)
from flowlayers.layers.lrn import LRN
from flowlayers.layers.normalisation import GroupNorm, LayerNorm, RMSNorm
from flowlayers.layers.parameter import Slot
from flowlayers.layers.passing import Identity, Probe, Split, StopGradient
from flowlayers.layers.pooling import AdaptivePooling, Pooling
from flowlayers.layers.rbm import RBM
from flowlayers.layers.resampling import Crop, Pad, Upsample
from flowlayers.layers.resize import Resize
from flowlayers.layers.shaping import Concat, Flatten, Permute, Reshape, Slice

__all__ = [
    "GELU",
    "LRN",
    "RBM",
    "Accuracy",
    "AdaptivePooling",
    "Add",
    "ArgMax",
    "Attention",
    "BatchNorm",
    "Bias",
    "Binarize",
    "Clip",
    "Concat",
    "ContrastiveLoss",
    "Convolution",
    "Crop",
    "Deconvolution",
    "DiceLoss",
    "DropPath",
    "Dropout",
    "Elementwise",
    "Embedding",
    "EuclideanLoss",
    "FeatureMemory",
    "FeatureSum",
    "Flatten",
    "FocalLoss",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "HuberLoss",
    "Identity",
    "InnerProduct",
    "Layer",
    "LayerNorm",
    "LocallyConnected",
    "Loss",
    "MatMul",
    "Maximum",
    "Multiply",
    "PReLU",
    "Pad",
    "Permute",
    "Pooling",
    "Power",
    "Prepend",
    "Probe",
    "RMSNorm",
    "RangeLookup",
    "ReLU",
    "Reshape",
    "Resize",
    "Scale",
    "SiLU",
    "Sigmoid",
    "SigmoidCrossEntropyLoss",
    "Slice",
    "Slot",
    "Softmax",
    "SoftmaxLoss",
    "Split",
    "StopGradient",
    "Subtract",
    "SumLoss",
    "Tanh",
    "Threshold",
    "Upsample",
    "register",
]
