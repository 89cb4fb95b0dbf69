"""The rules of SINGA's jobs, on files written here."""

from pathlib import Path

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import Error, ModelFileError, NetError
from flowlayers.layers.layer import REGISTRY
from flowlayers.wire.binary import Checkpoint, floats
from tests.interop.writing import CPU, close, command, losses, run, write

SGD = "updater { type: kSGD learning_rate { base_lr: 0.1 } }"
RANDOM = "init { type: kGaussian std: 0.1 }"


def layer(name, kind, sources="", more=""):
    wires = " ".join(f'srclayers: "{source}"' for source in sources.split())
    return f'layer {{ name: "{name}" type: {kind} {wires} {more} }}'


def inputs(conf="scale: 0.01"):
    return [
        layer("data", "kShardData", more='sharddata_conf { path: "shard" batchsize: 4 }'),
        layer("rgb", "kRGBImage", "data", f"rgbimage_conf {{ {conf} }}"),
        layer("label", "kLabel", "data"),
    ]


def dense(name, source, units=4, weight=RANDOM, conf=""):
    params = f'param {{ name: "w_{name}" {weight} }} param {{ name: "b_{name}" init {{ value: 0 }} }}'
    return layer(name, "kInnerProduct", source, f"innerproduct_conf {{ num_output: {units} {conf} }} {params}")


def classify(source):
    return dense("ip", source) + layer("loss", "kSoftmaxLoss", "ip label")


def job(*layers, more=SGD, steps=1):
    head = f'name: "job" train_steps: {steps} disp_freq: 1 cluster {{ workspace: "space" }}'
    return write("job.conf", head, more, "neuralnet {", *layers, "}")


def start(path):
    return fl.Model(fl.interop.load_job(path).net, **CPU)


@pytest.fixture
def flat(records):
    return 0.01 * records[0][:4].reshape(4, -1)


@pytest.mark.parametrize(("mark", "factor"), [("", 1), ("valid_steps: 0", 2)])
def test_the_euclidean_loss_has_its_dialects_gradient_and_sharers_take_the_mean(mark, factor, folder, flat):
    back = dense("back", "code", 168, 'share_from: "w_code"', "transpose: true")
    path = job(*inputs(), layer("loss", "kEuclideanLoss", "back rgb"), back, dense("code", "rgb"), more=f"{SGD} {mark}")
    weight = start(path).parameters["code.weight"]
    model, lines = run(path)
    code = flat @ weight.T
    error = code @ weight - flat
    assert losses(lines) == pytest.approx([(error**2).sum() / 4], rel=1e-5)
    slope = factor * error / 4
    close(model.parameters["code.weight"], weight - 0.1 * (code.T @ slope + (slope @ weight.T).T @ flat) / 2, 1e-5)
    close(model.parameters["back.bias"], -0.1 * slope.sum(0), 1e-5)


def test_adagrad_has_its_delta_under_the_root(folder, flat):
    path = job(*inputs(), classify("rgb"), more="updater { type: kAdaGrad delta: 0.01 learning_rate { base_lr: 0.1 } }")
    powers = np.exp(flat @ start(path).parameters["ip.weight"].T)
    gradient = (powers / powers.sum(1, keepdims=True) - np.eye(4)).mean(0)
    close(run(path)[0].parameters["ip.bias"], -0.1 * gradient / np.sqrt(gradient**2 + 0.01), 1e-6)


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("kFixed", lambda t: 0.5),
        ("kStep step_conf { gamma: 0.5 change_freq: 3 }", lambda t: 0.5 * 0.5 ** (t // 3)),
        ("kLinear linear_conf { change_freq: 8 final_lr: 0.3 }", lambda t: 0.5 - 0.2 * t / 8),
        ("kExponential exponential_conf { change_freq: 4 }", lambda t: 0.5 / 2 ** (t / 4)),
        ("kInverse inverse_conf { gamma: 0.1 pow: 0.75 }", lambda t: 0.5 * (1 + 0.1 * t) ** -0.75),
        ("kInverseT inverset_conf { final_lr: 5 }", lambda t: 0.5 / (1 + t / 5)),
        ("kFixedStep fixedstep_conf { step: [0, 4] step_lr: [0.2, 0.02] }", lambda t: 0.2 if t < 4 else 0.02),
    ],
)
def test_learning_rates(text, rate, folder):
    path = job(*inputs(), classify("rgb"), more=f"updater {{ learning_rate {{ base_lr: 0.5 type: {text} }} }}")
    optimizer = fl.interop.load_job(path).optimizer
    ours = [optimizer.rate * (optimizer.schedule or (lambda t: 1))(t) for t in range(12)]
    assert ours == pytest.approx([rate(t) for t in range(12)])


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [
        ("", 1, 0),
        ("type: kGaussian mean: 1 std: 2 value: 3", 3, 6),
        ("type: kUniform low: 0 high: 2", 1, 3**-0.5),
        ("type: kGaussianSqrtFanIn", 0, 168**-0.5),
        ("type: kUniformSqrtFanIn", 0, 168**-0.5),
        ("type: kUniformSqrtFanInOut", 0, (3 * (500 + 168)) ** -0.5),
    ],
)
def test_initialisers(init, mean, deviation, folder):
    weight = start(job(*inputs(), dense("wide", "rgb", 500, f"init {{ {init} }}"))).parameters["wide.weight"]
    assert weight.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.02)


@pytest.mark.parametrize(("kind", "total"), [("kPooling", 9), ("kCPooling", 1)])
def test_pooling_rounds_down_and_gives_a_tie_to_all_or_to_the_first(kind, total, folder):
    model = start(job(*inputs(), layer("pool", kind, "rgb", "pooling_conf { kernel: 3 stride: 2 }")))
    dump = model.dump({"rgb": np.ones((1, 3, 8, 7))}, {"pool": np.ones((1, 3, 3, 3))})
    assert dump.gradients["rgb"].sum() == 27 * total


def test_the_parsers_take_off_the_mean_and_crop_tests_from_the_centre(folder, records):
    conf = 'scale: 0.5 meanfile: "mean.binaryproto" cropsize: 4 mirror: true'
    batch = next(
        iter(fl.interop.load_job(job(*inputs(conf), classify("rgb"), more=SGD + "test_steps: 1")).test.epoch(0))
    )
    close(batch["rgb"], 0.5 * (records[0] - records[0].mean(0))[:4, :, 2:6, 1:5])
    fl.data.write_shard("digits", [{"image": image[0], "label": 0} for image in records[0]])
    digits = layer("mnist", "kMnist", "data", "mnist_conf { norm_a: 127.5 norm_b: 1 }")
    path = job(inputs()[0].replace('"shard"', '"digits"'), digits, inputs()[2], classify("mnist"))
    close(next(iter(fl.interop.load_job(path).train.epoch(0)))["mnist"], records[0][:4, :1] / 127.5 - 1)


def test_prefetch_sublayers_slices_and_bridges_change_nothing(folder):
    expected = losses(run(job(*inputs(), classify("rgb"), steps=3))[1])
    sublayers = " ".join(each.replace("layer {", "sublayers {", 1) for each in inputs())
    prefetch = layer("ahead", "kPrefetch", more=f"prefetch_conf {{ {sublayers} }}")
    assert losses(run(job(prefetch, classify("rgb"), steps=3))[1]) == expected
    wired = [
        layer("cut", "kSlice", "ahead", "slice_conf { slice_dim: 3 }"),
        layer("a", "kBridgeSrc", "cut"),
        layer("b", "kSplit", "cut"),
        layer("joined", "kConcate", "a b", "concate_conf { concate_dim: 3 }"),
        classify("joined").replace('"label"', '"ahead"'),
    ]
    assert losses(run(job(prefetch, *wired, steps=3))[1]) == pytest.approx(expected)


def test_validation_tests_and_checkpoints_each_keep_their_own_times(folder):
    times = "test_steps: 1 test_freq: 3 validate_steps: 2 validate_freq: 2 validate_after: 1 checkpoint_freq: 2 "
    _, lines = run(job(*inputs(), classify("rgb"), more=times + "checkpoint_after: 2 " + SGD, steps=5))
    steps = {phase: [line["step"] for line in lines if line["phase"] == phase] for phase in ("test", "validation")}
    assert steps == {"test": [0, 3, 5], "validation": [1, 3, 5]}
    assert sorted(path.name for path in Path("space/checkpoint").iterdir()) == [f"step{k}-worker0" for k in (2, 4, 5)]


def rbm(source, conf="rbm_conf { hdim: 5 }"):
    visible = f'param {{ name: "w" {RANDOM} }} param {{ name: "v" init {{ value: 0 }} }}'
    hidden = 'param { name: "w_" share_from: "w" } param { name: "h" init { value: 0 } }'
    return layer("vis", "kRBMVis", f"{source} hid", visible) + layer("hid", "kRBMHid", "vis", f"{conf} {hidden}")


@pytest.mark.parametrize(("conf", "early"), [("rbm_conf { hdim: 5 }", False), ("rbmhid_conf { hid_dim: 5 }", True)])
def test_contrastive_divergence_halves_the_weights_gradient_and_leaves_the_layers_below(conf, early, folder):
    below = dense("low", "rgb", 6) + layer("squash", "kSigmoid", "low")
    path = job(*inputs(), below, rbm("squash", conf), more=SGD + " train_one_batch { alg: kCD cd_conf { cd_k: 2 } }")
    loaded = fl.interop.load_job(path)
    assert loaded.algorithm == fl.optim.ContrastiveDivergence(2, sample_visible=early)
    by_hand = fl.Model(loaded.net, algorithm=loaded.algorithm, **CPU)
    by_hand.forward(next(iter(loaded.train.epoch(0))))
    by_hand.backward()
    model, _ = run(path)
    for name, share in {"hid.weight": 0.5, "hid.bias": 1, "hid.visible_bias": 1}.items():
        close(model.parameters[name], by_hand.parameters[name] - 0.1 * share * by_hand.gradients[name], 1e-7)
    close(model.parameters["low.weight"], by_hand.parameters["low.weight"], 0)
    assert Path("space/checkpoint/step1-worker0" + ".bin" * early).is_file()


def test_a_checkpoint_holds_params_by_name_and_feeds_the_next_job(folder, records):
    params = f'param {{ name: "w1" {RANDOM} }} param {{ name: "b1" }}'
    convolution = layer("conv", "kConvolution", "rgb", f"convolution_conf {{ num_filters: 2 kernel: 3 }} {params}")
    model, _ = run(job(*inputs(), convolution, classify("conv"), steps=2))
    checkpoint = Checkpoint.FromString(Path("space/checkpoint/step2-worker0").read_bytes())
    assert (list(checkpoint.name), list(checkpoint.version)) == (["w1", "b1", "w_ip", "b_ip"], [2] * 4)
    assert list(checkpoint.blob[0].shape) == [2, 27]
    close(floats(checkpoint.blob[0]), model.parameters["conv.weight"].ravel(), 0)

    np.save("images.npy", records[0])
    command("predict", "job.conf", "images.npy", "--weights", "space/checkpoint/step2-worker0", "--output", "out.npz")
    close(np.load("out.npz")["ip"], model.predict({"rgb": 0.01 * records[0]})["ip"])
    command("convert", "job.conf", "again.bin", "--weights", "run")
    assert Checkpoint.FromString(Path("again.bin").read_bytes()).blob == checkpoint.blob

    more = SGD + ' checkpoint_path: "space/checkpoint/step2-worker0"'
    renamed = convolution.replace('"conv"', '"first"')
    loaded = fl.interop.load_job(job(*inputs(), renamed, classify("first"), more=more))
    close(loaded.weights["first.weight"], model.parameters["conv.weight"], 0)
    with pytest.raises(NetError, match=r"first\.weight: the param w1 is \(2, 12\) in the net, but \(2, 27\)"):
        fl.interop.load_job(job(*inputs(), renamed.replace("kernel: 3", "kernel: 2"), classify("first"), more=more))
    with pytest.raises(ModelFileError, match="step9-worker0 does not exist; its folder has step2-worker0"):
        fl.interop.load_job(job(*inputs(), classify("rgb"), more=more.replace("step2", "step9")))


def test_every_cut_of_a_checkpoint_is_an_error(folder):
    path = job(*inputs("cropsize: 1"), classify("rgb"))
    net, whole = run(path)[0].net, Path("space/checkpoint/step1-worker0").read_bytes()
    for length in range(len(whole)):
        Path("cut").write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            fl.interop.read_weights(net, "cut", names={})


def test_a_user_type_is_found_in_the_registry_and_takes_its_extension_as_settings(folder, request):
    request.addfinalizer(lambda: REGISTRY.pop("Stretch", None))
    write(
        "mine.py",
        "import flowlayers as fl",
        "@fl.layers.register",
        "class Stretch(fl.layers.Elementwise):",
        "    shift: float",
        "    gain: fl.Parameter = True",
        "    def value(self, x, gain): return x * gain + self.shift",
        "    def derivative(self, x, y, gain): return gain, x",
    )
    own = 'layer { name: "own" user_type: "kStretch" srclayers: "rgb" [mine.conf] { shift: -1.5 }'
    path = job(*inputs(), own + ' param { name: "g" lr_scale: 0 init { value: 2 } } }', classify("own"))
    assert "kStretch is a user_type that is not registered" in command("train", path).stderr
    assert command("train", path, "--import", "mine.py", "--out", "run").exit_code == 0
    close(
        fl.load("run", **CPU).predict({"rgb": np.ones((1, 3, 8, 7))}, outputs=["own"])["own"],
        np.full((1, 3, 8, 7), 0.5),
    )


def test_include_is_honoured_and_an_unknown_setting_of_a_layer_is_refused(folder):
    phases = layer("act", "kReLU", "rgb", "include: kTrain"), layer("act", "kSigmoid", "rgb", "include: kTest")
    model = fl.interop.load(job(*inputs(), *phases), **CPU)
    close(model.predict({"rgb": np.zeros((1, 3, 8, 7))})["act"], np.full((1, 3, 8, 7), 0.5))
    with pytest.raises(Error, match=r"(?s)job\.conf: .*ceil .* may change the result"):
        fl.interop.load(job(*inputs(), layer("pool", "kPooling", "rgb", "pooling_conf { kernel: 2 ceil: true }")))


def test_fields_that_are_not_acted_on_are_named(folder, caplog):
    relu = layer("relu", "kReLU", "rgb", "partition_dim: 1 dropout_conf { } relu_conf { negative_slope: 0.1 }")
    fl.interop.load_job(
        job(*inputs(), relu, classify("relu"), more=SGD + " debug: true gpu: 0"), settings={"cluster.nworker_groups": 2}
    )
    for part in (
        "relu: dropout_conf",
        "negative_slope is honoured",
        "debug",
        "ignoring gpu",
        "nworker_groups",
    ):
        assert part in caplog.text


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("a", "kGRU", "rgb"), layer("b", "kOneHot", "a")], r"(?s)kGRU is not supported \(a\).*kOneHot"),
        ([layer("a", "kReLU", "nothing")], "a: reads 'nothing'"),
        ([layer("a", "kReLU", "b"), layer("b", "kReLU", "a")], "form a cycle"),
        ([layer("a", "kReLU", "data")], "a: reads the data layer"),
        ([layer("rgb", "kReLU", "label")], "rgb: .*a name of its own"),
        (
            [layer("a", "kInnerProduct", "rgb", "innerproduct_conf { num_output: 2 }")],
            "a: needs a param for its weight",
        ),
        ([dense("a", "rgb", weight='share_from: "w"')], "w_a: has share_from 'w', which no layer has"),
        (["layer { name: 3 }"], r"job\.conf:7:15: "),
    ],
)
def test_a_job_that_cannot_work_says_why(layers, message, folder):
    with pytest.raises(Error, match=message):
        fl.interop.load_job(job(*inputs(), *layers))


def test_partition_dim_and_the_cluster_map_onto_ranks(folder, caplog):
    wide = dense("wide", "rgb", 5).replace("innerproduct_conf", "partition_dim: 1 innerproduct_conf")
    layers = [*inputs(), wide, layer("relu", "kReLU", "wide", "partition_dim: 0"), classify("relu")]
    cluster = {"cluster.nworkers_per_group": 2, "cluster.nserver_groups": 2, "neuralnet.partition_dim": -1}
    loaded = fl.interop.load_job(job(*layers, steps=3), settings=cluster)
    parts = {line.split()[0] for line in loaded.net.summary(4, ranks=2).splitlines()}
    assert {"wide@01", "wide/slice@01", "relu@01", "ip@00"} <= parts and "ip@01" not in parts
    assert "nserver_groups has no effect: there are no parameter servers" in caplog.text
    split = loaded.run(ranks=2, quiet=True, **CPU)
    assert "mpiexec" not in caplog.text and Path("space/checkpoint/step3-worker0").is_file()
    close(split.parameters["wide.weight"], loaded.run(quiet=True, **CPU).parameters["wide.weight"])
    assert "start it with mpiexec -n 2" in caplog.text
    with pytest.raises(NetError, match="partition_dim must be 0, 1, or -1 for none, but is 2"):
        fl.interop.load_job("job.conf", settings={"neuralnet.partition_dim": 2})


@pytest.mark.parametrize(
    ("conf", "is_refused"),
    [
        ("slice_conf { slice_dim: 1 slice_num: 1 }", False),
        ("split_conf { split_num: 1 }", False),
        ("rbm_conf { bias_term: true }", False),
        ("rbm_conf { bias_term: false }", True),
        ("slice_conf { slice_dim: 1 overlap: 1 }", True),
    ],
)
def test_singas_own_fields_that_change_nothing_are_skipped(conf, is_refused, folder, flat):
    kind = "kSlice" if conf.startswith("slice") else "kSplit"
    path = job(*inputs(), layer("passed", kind, "rgb", conf), classify("passed"))
    if is_refused:
        with pytest.raises(Error, match="may change the result"):
            start(path)
    else:
        assert start(path).parameters["ip.weight"].shape == (4, flat.shape[1])
