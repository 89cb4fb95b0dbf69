"""The layers of a net, and the bases for writing one's own."""

from flowlayers.layers.activations import Binarize, Dropout, Power, RangeLookup, ReLU, Sigmoid, Softmax, Tanh, Threshold
from flowlayers.layers.arithmetic import Add, Maximum, Multiply, Subtract
from flowlayers.layers.batch_norm import BatchNorm
from flowlayers.layers.channelwise import Bias, PReLU, Scale
from flowlayers.layers.classification import Accuracy, SoftmaxLoss
from flowlayers.layers.convolution import Convolution, Deconvolution, LocallyConnected
from flowlayers.layers.elementwise import Elementwise
from flowlayers.layers.features import FeatureMemory, FeatureSum
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.linear import InnerProduct
from flowlayers.layers.loss import Loss
from flowlayers.layers.losses import ContrastiveLoss, EuclideanLoss, SigmoidCrossEntropyLoss, SumLoss
from flowlayers.layers.lrn import LRN
from flowlayers.layers.parameter import Slot
from flowlayers.layers.passing import Identity, Probe, Split, StopGradient
from flowlayers.layers.pooling import Pooling
from flowlayers.layers.rbm import RBM
from flowlayers.layers.resampling import Crop, Pad, Upsample
from flowlayers.layers.shaping import Concat, Flatten, Reshape, Slice

__all__ = [
    "LRN",
    "RBM",
    "Accuracy",
    "Add",
    "BatchNorm",
    "Bias",
    "Binarize",
    "Concat",
    "ContrastiveLoss",
    "Convolution",
    "Crop",
    "Deconvolution",
    "Dropout",
    "Elementwise",
    "EuclideanLoss",
    "FeatureMemory",
    "FeatureSum",
    "Flatten",
    "Identity",
    "InnerProduct",
    "Layer",
    "LocallyConnected",
    "Loss",
    "Maximum",
    "Multiply",
    "PReLU",
    "Pad",
    "Pooling",
    "Power",
    "Probe",
    "RangeLookup",
    "ReLU",
    "Reshape",
    "Scale",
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
