"""The layers of a net, and the bases for writing one's own."""

from flowlayers.layers.activations import Binarize, Power, RangeLookup, ReLU, Sigmoid, Tanh, Threshold
from flowlayers.layers.arithmetic import Add, Maximum, Multiply, Subtract
from flowlayers.layers.batch_norm import BatchNorm
from flowlayers.layers.channelwise import Bias, PReLU, Scale
from flowlayers.layers.classification import Accuracy, SoftmaxLoss
from flowlayers.layers.contrastive import ContrastiveLoss
from flowlayers.layers.convolution import Convolution, Deconvolution, LocallyConnected
from flowlayers.layers.dropout import Dropout
from flowlayers.layers.elementwise import Elementwise
from flowlayers.layers.feature_memory import FeatureMemory
from flowlayers.layers.feature_sum import FeatureSum
from flowlayers.layers.initializers import Slot
from flowlayers.layers.inner_product import InnerProduct
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.loss import Loss
from flowlayers.layers.lrn import LRN
from flowlayers.layers.passing import Identity, Probe, Split, StopGradient
from flowlayers.layers.pooling import Pooling
from flowlayers.layers.rbm import RBM
from flowlayers.layers.regression import EuclideanLoss, SigmoidCrossEntropyLoss
from flowlayers.layers.resampling import Crop, Pad, Upsample
from flowlayers.layers.reshaping import Flatten, Reshape
from flowlayers.layers.slicing import Concat, Slice
from flowlayers.layers.softmax import Softmax
from flowlayers.layers.total import SumLoss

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
