"""The layers of a net, and the bases for writing one's own."""

from flowlayers.layers.connection.passing import Identity, Probe, Split, StopGradient
from flowlayers.layers.connection.reshaping import Flatten, Reshape
from flowlayers.layers.connection.slicing import Concat, Slice
from flowlayers.layers.initializers import Slot
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.loss.classification import Accuracy, SoftmaxLoss
from flowlayers.layers.loss.contrastive import ContrastiveLoss
from flowlayers.layers.loss.loss import Loss
from flowlayers.layers.loss.regression import EuclideanLoss, SigmoidCrossEntropyLoss
from flowlayers.layers.loss.total import SumLoss
from flowlayers.layers.neuron.activations import Binarize, Power, RangeLookup, ReLU, Sigmoid, Tanh, Threshold
from flowlayers.layers.neuron.arithmetic import Add, Maximum, Multiply, Subtract
from flowlayers.layers.neuron.batch_norm import BatchNorm
from flowlayers.layers.neuron.channelwise import Bias, PReLU, Scale
from flowlayers.layers.neuron.convolution import Convolution, Deconvolution, LocallyConnected
from flowlayers.layers.neuron.dropout import Dropout
from flowlayers.layers.neuron.elementwise import Elementwise
from flowlayers.layers.neuron.feature_memory import FeatureMemory
from flowlayers.layers.neuron.feature_sum import FeatureSum
from flowlayers.layers.neuron.inner_product import InnerProduct
from flowlayers.layers.neuron.lrn import LRN
from flowlayers.layers.neuron.pooling import Pooling
from flowlayers.layers.neuron.rbm import RBM
from flowlayers.layers.neuron.resampling import Crop, Pad, Upsample
from flowlayers.layers.neuron.softmax import Softmax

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
