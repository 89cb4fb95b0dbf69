"""Lists the public names, signatures and flags. Run it to print them as public_names.txt has them."""

import dataclasses
import inspect
import re

import click

import flowlayers as fl
from flowlayers.backbones.backbone import Backbone, BackboneOutputs
from flowlayers.cli import main
from flowlayers.layers.call import Call
from flowlayers.model.model import Dump
from flowlayers.model.profile import LayerTime, Profile
from flowlayers.model.weights import LoadReport
from flowlayers.net.algorithms import ForwardPass
from flowlayers.stream import AsyncBatches, Batches
from flowlayers.stream.settings import Settings
from flowlayers.stream.statistics import StageTimes
from flowlayers.testing.check import Report

HANDED_OUT = (
    AsyncBatches,
    Backbone,
    BackboneOutputs,
    Batches,
    Dump,
    ForwardPass,
    LayerTime,
    LoadReport,
    Profile,
    Report,
    StageTimes,
)
"""Users get these from us, and do not make them."""
NOT_MADE_BY_USERS = (fl.Batch, fl.Progress, Call, *HANDED_OUT)
PRIVATE_TO_CALL = (
    *("arguments", "fields", "latest", "layer", "learned", "messenger", "name", "rank_slice", "reports", "runs"),
    *("shares_batch", "sizes", "state"),
)


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def of_class(name, kind, bases):
    """Members that one of the listed `bases` has are listed there."""
    made = kind not in NOT_MADE_BY_USERS and not issubclass(kind, BaseException)
    yield f"class {name}{signature(kind) if made else ''}"
    own = [base for base in kind.__mro__ if base.__module__.startswith("flowlayers")]
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    members = (
        {key for base in own for key in vars(base)} - fields
        if made
        else {*fields, *(key for base in own for key in vars(base))}
    )
    for key in sorted(members):
        if not key.startswith("_") and not any(hasattr(base, key) for base in own[1:] if base in bases):
            member = inspect.getattr_static(kind, key, None)
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def of_module(prefix, module):
    names = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
    for name in sorted(names):
        if inspect.ismodule(value := getattr(module, name)):
            yield from of_module(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}", value


def listed():
    found = [*of_module("fl", fl), *((kind.__name__, kind) for kind in HANDED_OUT)]
    classes = {value for _, value in found if inspect.isclass(value)}
    for name, value in found:
        yield from of_class(name, value, classes) if inspect.isclass(value) else [f"{name}{signature(value)}"]
    yield from (line for line in of_class("Call", Call, ()) if line.partition(".")[2] not in PRIVATE_TO_CALL)
    yield f"Backbone.__call__{signature(Backbone.__call__)}"
    yield f"the settings of any source {signature(Settings)}"
    yield f"the options of Lmdb, Shard and Tar {signature(fl.data.Tar.__base__)}"
    net = fl.Net(fl.layers.ReLU()(fl.Input("x")))
    for each in (net, fl.Model(net, device="cpu"), fl.Progress(0, 0, [], None)):
        yield from (f"fl.{type(each).__name__}.{key}" for key in sorted(vars(each)) if not key.startswith("_"))
    for name, command in sorted(main.commands.items()):
        arguments = [each.human_readable_name for each in command.params if isinstance(each, click.Argument)]
        yield f"flowlayers {' '.join([name, *arguments])}"
        for option in (each for each in command.params if isinstance(each, click.Option)):
            choices = "|".join(getattr(option.type, "choices", ())) or "VALUE"
            yield f"flowlayers {name} {option.opts[0]}{f' {choices}' * (not option.is_flag)}"


if __name__ == "__main__":
    print("\n".join(listed()))
