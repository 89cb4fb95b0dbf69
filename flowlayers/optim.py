"""Optimizers, schedules for their rate, and what else steers training."""

from flowlayers.net.algorithms import ContrastiveDivergence
from flowlayers.training.averaging import Polyak
from flowlayers.training.early_stopping import EarlyStopping
from flowlayers.training.optimizers import SGD, AdaDelta, AdaGrad, Adam, AdamW, LevenbergMarquardt, Nesterov, RMSProp
from flowlayers.training.plateau import Plateau
from flowlayers.training.schedules import (
    Cosine,
    Exponential,
    Inverse,
    MultiStep,
    Piecewise,
    Polynomial,
    Sigmoid,
    Step,
    WarmUp,
)

__all__ = [
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "ContrastiveDivergence",
    "Cosine",
    "EarlyStopping",
    "Exponential",
    "Inverse",
    "LevenbergMarquardt",
    "MultiStep",
    "Nesterov",
    "Piecewise",
    "Plateau",
    "Polyak",
    "Polynomial",
    "RMSProp",
    "Sigmoid",
    "Step",
    "WarmUp",
]
