"""The rules of Caffe's solvers and data layers, on files written here."""

import itertools
import math
from pathlib import Path

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.backends.cpu.device import Cpu
from flowlayers.backends.opening import open_device
from flowlayers.errors import Error
from flowlayers.interop.caffe.caffemodel import read_caffemodel
from tests.interop.writing import CPU, classify, close, command, data, dense, layer, losses, run, solver, write

FIXED = 'base_lr: 0.01 lr_policy: "fixed" '
TRAIN, TEST = "include { phase: TRAIN }", "include { phase: TEST }"


def batches(stream, count):
    with stream.run(epochs=None, workers=1) as endless:
        return list(itertools.islice(endless, count))


def label_sum(name="sum", more=""):
    """A loss that shows which records were read."""
    return layer(name, "Power", "label", more=f"loss_weight: 1 {more}")


@pytest.mark.parametrize(
    ("policy", "factor"),
    [
        ('"fixed"', lambda t: 1),
        ('"step" gamma: 0.5 stepsize: 3', lambda t: 0.5 ** (t // 3)),
        ('"exp" gamma: 0.9', lambda t: 0.9**t),
        ('"inv" gamma: 0.1 power: 0.75', lambda t: (1 + 0.1 * t) ** -0.75),
        ('"multistep" gamma: 0.1 stepvalue: 2 stepvalue: 7', lambda t: 0.1 ** ((t >= 2) + (t >= 7))),
        ('"poly" power: 2', lambda t: (1 - t / 10) ** 2),
        ('"sigmoid" gamma: -0.5 stepsize: 4', lambda t: 1 / (1 + math.exp(0.5 * (t - 4)))),
    ],
)
def test_rate_policies(policy, factor, folder):
    path = solver(data(), classify("data"), more=f"base_lr: 0.2 lr_policy: {policy}", steps=10)
    optimizer = fl.interop.load_job(path).optimizer
    rates = [optimizer.rate * (optimizer.schedule or (lambda t: 1))(t) for t in range(10)]
    assert rates == pytest.approx([0.2 * factor(t) for t in range(10)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("momentum: 0.9 weight_decay: 0.1", fl.optim.SGD(0.01, 0.9, weight_decay=0.1)),
        ('solver_type: NESTEROV weight_decay: 0.1 regularization_type: "L1"', fl.optim.Nesterov(0.01, 0, l1_decay=0.1)),
        ('type: "AdaGrad"', fl.optim.AdaGrad(0.01, 1e-8)),
        ('type: "RMSProp" rms_decay: 0.9', fl.optim.RMSProp(0.01, 0.9, 1e-8)),
        ('type: "AdaDelta" momentum: 0.9', fl.optim.AdaDelta(0.01, 0.9, 1e-8)),
        ('type: "Adam"', fl.optim.Adam(0.01, 0, 0.999, 1e-8)),
    ],
)
def test_solver_types_have_caffes_defaults(text, expected, folder):
    assert fl.interop.load_job(solver(data(), classify("data"), more=FIXED + text)).optimizer == expected


def test_the_sum_of_the_accumulated_gradients_is_clipped_and_then_divided(folder, records):
    weighted = layer("scale", "Scale", "data", more="loss_weight: 0.5 param { lr_mult: 2 decay_mult: 3 }")
    more = FIXED + "iter_size: 2 clip_gradients: 10 weight_decay: 0.1"
    model, lines = run(solver(data(), weighted, more=more, steps=1))
    total = 0.5 * 0.01 * records[0][:8].sum((0, 2, 3))
    close(model.parameters["scale.weight"], 1 - 0.02 * (total * 10 / np.linalg.norm(total) / 2 + 0.3), 1e-6)
    assert losses(lines) == pytest.approx([total.sum() / 2])


def test_shared_parameters_add_their_gradients_and_a_rate_of_zero_freezes(folder, records):
    def scale(name, param, more=""):
        return layer(name, "Scale", "data", more=f"loss_weight: 0.01 param {{ {param} }} {more}")

    layers = [scale("a", 'name: "w"'), scale("b", 'name: "w" lr_mult: 2'), scale("still", "lr_mult: 0")]
    model, _ = run(solver(data(), *layers, steps=1))
    assert set(model.parameters) == {"a.weight", "still.weight"}
    close(model.parameters["a.weight"], 1 - 0.02 * 2 * 1e-4 * records[0][:4].sum((0, 2, 3)), 1e-6)
    close(model.parameters["still.weight"], np.ones(3), 0)


def test_propagate_down_false_leaves_the_layers_below_as_they_were(folder):
    path = solver(
        data(),
        dense("low", "data"),
        classify("low").replace("inner_product_param", "propagate_down: false inner_product_param"),
    )
    job = fl.interop.load_job(path)
    before, after = fl.Model(job.net, **CPU).parameters, job.run(quiet=True, **CPU).parameters
    assert [np.array_equal(before[name], after[name]) for name in ("low.weight", "ip.weight")] == [True, False]


def test_batch_norm_keeps_caffes_three_blobs(folder, records):
    norm = layer("bn", "BatchNorm", "data", more="batch_norm_param { moving_average_fraction: 0.5 }")
    run(solver(data(), norm, classify("bn"), steps=2))
    first, second = (0.01 * records[0][start : start + 4] for start in (0, 4))
    blobs = read_caffemodel(Path("run/solver_iter_2.caffemodel"))["bn"]
    close(blobs[0], 0.5 * first.mean((0, 2, 3)) + second.mean((0, 2, 3)))
    close(blobs[1], 0.5 * first.var((0, 2, 3), ddof=1) + second.var((0, 2, 3), ddof=1))
    close(blobs[2], [1.5])


def test_records_are_read_in_key_order_as_stored_and_wrap_in_the_middle_of_a_batch(folder, records):
    job = fl.interop.load_job(solver(data(transform='mean_file: "mean.binaryproto" scale: 0.5'), classify("data")))
    read = np.concatenate([batch["data"] for batch in batches(job.train, 6)])
    close(read, 0.5 * (records[0] - records[0].mean(0))[np.arange(24) % 10])


def test_a_crop_is_random_in_training_and_central_in_tests_and_both_mirror(folder, records):
    path = solver(data(transform="crop_size: 4 mirror: true"), classify("data"), more=FIXED + "test_iter: 1")
    job = fl.interop.load_job(path, settings={"batch_size": 10})
    centre = records[0][0, :, 2:6, 1:5]
    tested = {batch["data"][0].astype("u1").tobytes() for batch in batches(job.test, 20)}
    assert tested == {centre.tobytes(), centre[:, :, ::-1].tobytes()}
    assert len({batch["data"][0].tobytes() for batch in batches(job.train, 20)}) > 8


def test_image_files_and_encoded_records_are_bgr(folder, records):
    Path("photos").mkdir()
    for number, image in enumerate(records[0][:4]):
        cv2.imwrite(f"photos/{number}.png", image.transpose(1, 2, 0))
    write("list.txt", *(f"{number}.png {number}" for number in range(4)))
    fl.data.write_lmdb("encoded", fl.data.Folder("list.txt", root="photos"))
    block = 'image_data_param { source: "list.txt" root_folder: "photos/" batch_size: 4 scale: 0.01 }'
    for source in (layer("data", "ImageData", "", "data label", block), data(source="encoded")):
        (batch,) = batches(fl.interop.load_job(solver(source, classify("data"))).train, 1)
        close(batch["data"], 0.01 * records[0][:4])
        assert batch["label"].tolist() == [0, 1, 2, 3]


def test_two_data_layers_each_wrap_at_their_own_length(folder):
    fl.data.write_lmdb("three", [{"image": np.full((1, 1, 1), k, np.float32), "label": 0} for k in range(3)])
    other = data(source="three", transform="", tops="target")
    path = solver(data(), other, dense("ip", "data", 1), layer("loss", "EuclideanLoss", "ip target"), label_sum())
    read = batches(fl.interop.load_job(path).train, 3)
    assert np.concatenate([batch["target"].ravel() for batch in read]).tolist() == [k % 3 for k in range(12)]
    assert np.concatenate([batch["label"] for batch in read]).tolist() == [k % 10 % 4 for k in range(12)]


def test_two_data_layers_each_keep_their_own_stored_colours(folder, records):
    fl.data.write_lmdb("noted", ({"image": image[::-1]} for image in records[0]), color_order="bgr")
    other = data(source="noted", tops="target")
    path = solver(data(), other, layer("loss", "EuclideanLoss", "data target"), label_sum())
    (batch,) = batches(fl.interop.load_job(path).train, 1)
    close(batch["data"], 0.01 * records[0][:4])
    close(batch["target"], 0.01 * records[0][:4])


def test_tests_take_test_iter_batches_and_carry_on_where_they_left_off(folder):
    layers = [data(TRAIN), data(TEST, batch=3), label_sum()]
    _, lines = run(solver(*layers, more=FIXED + "test_iter: 1 test_interval: 2", steps=5))
    tested = [(line["step"], line["loss"]) for line in lines if line["phase"] == "test"]
    assert tested == [(0, 0 + 1 + 2), (2, 3 + 0 + 1), (4, 2 + 3 + 0), (5, 1 + 0 + 1)]
    _, lines = run(solver(*layers, more=FIXED + "test_iter: 1 test_interval: 2 test_initialization: false"))
    assert [line["step"] for line in lines if line["phase"] == "test"] == [2, 4]


def test_stages_and_levels_choose_the_layers_of_each_test_net(folder):
    def times(factor, rule):
        return layer(f"x{factor}", "Power", "n", "n", f"power_param {{ scale: {factor} }} {rule}")

    layers = [
        data(),
        layer("n", "Power", "label"),
        times(2, 'include { stage: "a" } include { min_level: 2 }'),
        times(3, 'include { phase: TEST not_stage: "a" }'),
        times(5, "exclude { phase: TEST max_level: 1 }"),
        layer("loss", "Power", "n", more="loss_weight: 1"),
    ]
    states = 'test_iter: [1, 1, 1] test_state { stage: "a" } test_state { stage: "b" } test_state { level: 2 }'
    _, lines = run(solver(*layers, more=FIXED + states, steps=1))
    assert {line["phase"]: line["loss"] / 6 for line in lines} == {"train": 5, "a": 2, "b": 3, "test": 30}


def test_a_test_net_of_its_own_shares_weights_by_the_names_of_its_layers(folder):
    write("train.prototxt", data(), layer("drop", "Dropout", "data"), classify("drop"))
    write("test.prototxt", data(batch=10, tops="x y"), dense("ip", "x"), layer("loss", "SoftmaxWithLoss", "ip y"))
    write("solver.prototxt", 'train_net: "train.prototxt" test_net: "test.prototxt" test_iter: 1 max_iter: 3', FIXED)
    model, lines = run("solver.prototxt")
    assert set(model.parameters) == {"ip.weight", "ip.bias"}
    alone = fl.interop.load("test.prototxt", "run/solver_iter_3.caffemodel", **CPU)
    batch = batches(fl.interop.load_job("solver.prototxt").test, 1)[0]
    assert losses(lines, "test") == pytest.approx([alone.forward(batch, phase="test")["loss"]])
    close(fl.load("run", **CPU).predict(batch)["ip"], alone.predict(batch)["ip"])


def test_a_loss_of_weight_zero_is_reported_and_not_trained_on(folder):
    _, (line,) = run(
        solver(
            data(), classify("data"), layer("watch", "SoftmaxWithLoss", "scores label", more="loss_weight: 0"), steps=1
        )
    )
    assert line["watch.unscaled"] == pytest.approx(line["loss"])


def test_snapshots_go_where_the_solver_says_and_a_solver_can_start_from_one(folder):
    model, _ = run(solver(data(), classify("data"), more=FIXED + 'snapshot: 2 snapshot_prefix: "kept/net"', steps=5))
    assert sorted(path.name for path in Path("kept").iterdir()) == [f"net_iter_{k}.caffemodel" for k in (2, 4, 5)]
    job = fl.interop.load_job(solver(data(), classify("data"), more=FIXED + 'weights: "kept/net_iter_5.caffemodel"'))
    close(job.weights["ip.weight"], model.parameters["ip.weight"], 0)


def test_a_snapshot_that_cannot_be_written_goes_to_the_runs_folder(folder, caplog):
    more = FIXED + 'snapshot_prefix: "mean.binaryproto/net" snapshot_format: HDF5'
    run(solver(data(), classify("data"), more=more, steps=1))
    assert Path("run/net_iter_1.caffemodel.h5").is_file()
    assert "cannot be written" in caplog.text


def test_gpu_mode_with_no_gpu_says_so_and_uses_the_cpu(folder, caplog):
    if not isinstance(open_device("auto", 1), Cpu):
        pytest.skip("there is a GPU here")
    model = fl.interop.load_job(solver(data(), classify("data"), more=FIXED + "solver_mode: GPU")).run(threads=1)
    assert isinstance(model.device, Cpu)
    assert "solver_mode is GPU, but no GPU can be used; training on the CPU" in caplog.text


def test_the_command_line_overrides_data_steps_and_fields(folder):
    path = solver(data(source="elsewhere/lmdb"), classify("data"))
    assert "elsewhere/lmdb does not exist" in command("train", path).stderr
    done = command("train", path, "--data", folder, "--steps", 2, "--set", "base_lr=0.5", "--out", "run")
    assert done.exit_code == 0
    assert '"rate": 0.5' in Path("run/metrics.jsonl").read_text()
    assert fl.load("run", **CPU).step == 2
    assert "cannot set bass_lr" in command("train", path, "--set", "bass_lr=1").stderr
    assert "is a net; to train it" in command("train", "net.prototxt").stderr


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('base_lr: 1 lr_policy: "cosine"', "lr_policy must be one of .*'cosine'"),
        ('base_lr: 1 lr_policy: "step"', "needs a stepsize"),
        ('lr_policy: "fixed"', "needs a base_lr"),
        (FIXED + 'type: "adam"', "type must be one of .*Adam.*'adam'"),
        (FIXED + "momentum: 1.5", "momentum must be under 1"),
        (FIXED + 'train_net: "net.prototxt"', "exactly one of net"),
        (FIXED + 'test_net: "net.prototxt"', "a test_iter for each test net"),
        (FIXED + 'weights: "gone.caffemodel"', "gone.caffemodel: No such file"),
    ],
)
def test_a_solver_that_cannot_work_says_why(more, message, folder):
    with pytest.raises(Error, match=message):
        fl.interop.load_job(solver(data(), classify("data"), more=more))
