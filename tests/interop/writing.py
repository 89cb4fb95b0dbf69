"""Small Caffe and SINGA files, and short ways to run them."""

from pathlib import Path

import numpy as np
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.training.run_folder import read_metrics
from flowlayers.wire.binary import CaffeModel

CPU = {"device": "cpu", "threads": 1}
FILLED = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" min: -0.1 max: 0.1 }'


def write(name, *parts):
    Path(name).write_text("\n".join(parts), encoding="utf-8")
    return name


def layer(name, kind, bottoms, tops=None, more=""):
    wires = [f'bottom: "{each}"' for each in bottoms.split()]
    wires += [f'top: "{each}"' for each in (name if tops is None else tops).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {more} }}'


def data(more="", batch=4, transform="scale: 0.01", source="lmdb", tops="data label"):
    block = f'data_param {{ source: "{source}" backend: LMDB batch_size: {batch} }} transform_param {{ {transform} }}'
    return layer(tops.split()[0], "Data", "", tops, f"{block} {more}")


def given(*shape, name="data"):
    return layer(name, "Input", "", more=f"input_param {{ shape {{ dim: {list(shape)} }} }}")


def dense(name, bottom, units=4, more="", settings="", top=None):
    block = f"inner_product_param {{ num_output: {units} {FILLED} {settings} }}"
    return layer(name, "InnerProduct", bottom, top, f"{block} {more}")


def conv(name, bottom, settings="kernel_size: 3", more="", kind="Convolution", top=None):
    return layer(name, kind, bottom, top, f"convolution_param {{ num_output: 4 {FILLED} {settings} }} {more}")


def classify(bottom, more=""):
    return dense("ip", bottom, top="scores") + layer("loss", "SoftmaxWithLoss", "scores label", more=more)


def solver(*layers, more='base_lr: 0.01 lr_policy: "fixed"', steps=4):
    write("net.prototxt", *layers)
    return write("solver.prototxt", f'net: "net.prototxt" max_iter: {steps} display: 1', more)


def run(path, out="run", **options):
    """The trained model and its lines of metrics."""
    model = fl.interop.load_job(path, **options).run(out, quiet=True, overwrite=True, **CPU)
    return model, read_metrics(Path(out))


def losses(lines, phase="train"):
    return [line["loss"] for line in lines if line["phase"] == phase]


def command(*arguments):
    hardware = ["--device", "cpu", "--threads", "1"] * (arguments[0] != "convert")
    return CliRunner().invoke(main, [*map(str, arguments), *hardware], catch_exceptions=False)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def randomised(net):
    """A model in which no parameter has a value, such as 0 or 1, that would hide a mistake."""
    model = fl.Model(net, **CPU)
    for seed, (name, values) in enumerate(model.parameters.items()):
        mask, new = net.variables[name].slot.mask, noise(*values.shape or (1,), seed=seed).reshape(values.shape) / 2
        new = abs(new) + 0.5 if name.endswith(("_var", "_count")) else new
        model.parameters[name] = new if mask is None else new * mask
    return model


def close(actual, expected, tolerance=1e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def initial_weights(runs, solver, folder):
    """The file of weights from which to follow one of Caffe's recorded runs.

    In the ninth step of AdaDelta's, an input of the PReLU is 1.5e-7 in float64, but Caffe rounded it to below 0. On the
    other side of that kink the last three losses differ by 5e-4, so its bias starts 2e-6 lower, on Caffe's side.
    """
    if solver != "adadelta":
        return runs / "initial.caffemodel"
    caffemodel = CaffeModel.FromString((runs / "initial.caffemodel").read_bytes())
    (blob,) = (layer.blobs[1] for layer in caffemodel.layer if layer.name == "conv1")
    blob.data[0] = (np.frombuffer(blob.data[0], np.float32) - np.float32(2e-6) * (np.arange(12) == 2)).tobytes()
    (folder / "initial.caffemodel").write_bytes(caffemodel.SerializeToString())
    return folder / "initial.caffemodel"
