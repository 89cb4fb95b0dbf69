"""Optimizers, schedules for their rate, and what else steers training."""

from flowlayers.net.algorithms import Algorithm, ContrastiveDivergence
from flowlayers.optim.optimizers import (
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    AdamW,
    LevenbergMarquardt,
    Nesterov,
    Optimizer,
    RMSProp,
)
from flowlayers.optim.policies import EMA, EarlyStopping, Plateau, Polyak
from flowlayers.optim.schedules import (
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
    "EMA",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Algorithm",
    "ContrastiveDivergence",
    "Cosine",
    "EarlyStopping",
    "Exponential",
    "Inverse",
    "LevenbergMarquardt",
    "MultiStep",
    "Nesterov",
    "Optimizer",
    "Piecewise",
    "Plateau",
    "Polyak",
    "Polynomial",
    "RMSProp",
    "Sigmoid",
    "Step",
    "WarmUp",
]
