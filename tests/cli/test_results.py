import json
import shutil

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.tools.demo import SAMPLE
from flowlayers.training.run_folder import read_metrics

COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
JOB = """
import flowlayers as fl

def build(data, size=6):
    image = fl.parsers.Image(size, crop="center", resize=8, color="bgr", mean=(90, 100, 110), std=(50, 60, 70))
    stream = fl.data.Folder(data, batch_size=8, shuffle=True) | image | fl.parsers.Label()
    scores = fl.layers.InnerProduct(3, name="scores")(fl.Input("image", (3, size, size)))
    net = fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("label")))
    return fl.Job(net, train=stream, test=stream, optimizer=fl.optim.SGD(0.01), steps=40)
"""


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def figures(model, data, *options):
    return json.loads(invoke("eval", model, "--data", data, "--json", *options).stdout)


def refusal(model, data):
    return invoke("eval", model, "--data", data, status=1).stderr


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Ten noisy photos of each colour, of which one among the red is blue; a job; and its run."""
    home, random = tmp_path_factory.mktemp("results"), np.random.default_rng(0)
    for name, color in COLORS.items():
        (home / "photos" / name).mkdir(parents=True)
        for k in range(10):
            pixels = random.integers(-40, 40, (10 + k, 14, 3)) + (COLORS["blue"] if (name, k) == ("red", 0) else color)
            PIL.Image.fromarray(pixels.astype(np.uint8)).save(home / "photos" / name / f"{k}.png")
    (home / "job.py").write_text(JOB)
    invoke("train", home / "job.py", "--data", home / "photos", "--out", home / "run")
    return home


@pytest.fixture
def photos(home, tmp_path):
    return shutil.copytree(home / "photos", tmp_path / "photos")


@pytest.mark.parametrize("packing", [None, (), ("--format", "shard"), ("--encoding", "raw", "--color", "bgr")])
def test_eval_repeats_the_jobs_own_test_from_any_format(home, tmp_path, packing):
    data = home / "photos"
    if packing is not None:
        invoke("pack", data, data := tmp_path / "packed", *packing)
    found, last = figures(home / "run", data), read_metrics(home / "run")[-1]
    assert (found["loss"], found["accuracy"]) == pytest.approx((last["loss"], last["accuracy"]), rel=1e-5)
    assert found["confusion"] == [[0, 0, 10], [1, 1, 10], [2, 0, 1], [2, 2, 9]]


def test_eval_prints_each_class(home):
    lines = invoke("eval", home / "run", "--data", home / "photos").stdout.splitlines()
    assert (lines[0], lines[2]) == ("records: 30", "accuracy: 96.7%")
    assert [line.split() for line in lines[-3::2]] == [
        ["blue", "10", "100.0%", "90.9%", "95.2%"],
        ["red", "10", "90.0%", "100.0%", "94.7%"],
    ]


def test_classes_are_matched_by_name(home, photos):
    shutil.rmtree(photos / "blue")
    found = figures(home / "run", photos)
    assert [(c["name"], c["records"], c["recall"]) for c in found["classes"]] == [
        ("blue", 0, None),
        ("green", 10, 1),
        ("red", 10, 0.9),
    ]
    (photos / "red").rename(photos / "mauve")
    assert "the model lacks: 'mauve'; it knows 'blue', 'green', 'red'" in refusal(home / "run", photos)


@pytest.mark.parametrize("part", ["test", "val", "val.csv"])
def test_eval_takes_the_test_part_of_image_folders_and_lists(home, photos, tmp_path, part):
    root = tmp_path / "split"
    if part.endswith(".csv"):
        shutil.copytree(photos, root / "images")
        (root / "train.csv").write_text("file,label\nimages/blue/1.png,blue\n")
        (root / part).write_text("file,label\n" + "".join(f"images/green/{k}.png,green\n" for k in range(10)))
    else:
        shutil.copytree(photos, root / "train")
        shutil.copytree(photos / "green", root / part / "green")
    assert figures(home / "run", root)["confusion"] == [[1, 1, 10]]


def test_eval_says_when_bare_labels_may_be_the_models_class_names(home, photos, tmp_path):
    model = fl.load(home / "run")
    model.classes = ["1", "10", "2"]
    model.save(tmp_path / "model.safetensors")
    (photos / "list.txt").write_text("red/1.png 2\n")
    assert "in the order '1', '10', '2'" in invoke("eval", tmp_path, "--data", photos / "list.txt").stderr
    for color, name in zip(COLORS, model.classes, strict=True):
        (photos / color).rename(photos / name)
    result = invoke("eval", tmp_path, "--data", photos)
    assert "accuracy: 96.7%" in result.stdout and "order" not in result.stderr


def test_a_caffe_deploy_net_is_given_a_loss(home, photos, tmp_path):
    model = fl.load(home / "run")
    deploy = fl.Model(
        fl.Net(fl.layers.Softmax()(fl.layers.InnerProduct(3, name="scores")(fl.Input("data", (3, 6, 6)))))
    )
    deploy.load_weights(model.parameters)
    fl.interop.save(deploy, tmp_path / "net.prototxt")
    options = ("--weights", tmp_path / "net.caffemodel", "--mean", "90,100,110", "--scale", 0.02)
    invoke("predict", tmp_path / "net.prototxt", photos, *options, "--output", tmp_path / "out.npz")
    (chances,) = np.load(tmp_path / "out.npz").values()
    found = figures(tmp_path / "net.prototxt", photos, *options)
    assert found["loss"] == pytest.approx(-np.log(chances[np.arange(30), np.arange(30) // 10]).mean(), rel=1e-4)
    assert [each["name"] for each in found["classes"]] == list(COLORS)

    shutil.rmtree(photos / "blue")
    assert "has 2 classes for its 3 scores" in refusal(tmp_path / "net.prototxt", photos)
    (photos / "green").rename(photos / "1")
    (photos / "red").rename(photos / "2")
    assert figures(tmp_path / "net.prototxt", photos, *options)["accuracy"] == pytest.approx(0.95)


def test_a_caffe_net_whose_own_data_is_gone_takes_its_shape_from_the_data_given(tmp_path):
    (tmp_path / "net.prototxt").write_text("""
        layer { name: "d" type: "Data" top: "data" top: "truth" data_param { source: "gone" batch_size: 100 } }
        layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip" inner_product_param { num_output: 10 } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "truth" top: "loss" }
    """)
    assert figures(tmp_path / "net.prototxt", SAMPLE)["loss"] == pytest.approx(np.log(10))  # Its weights are 0.


def test_images_for_a_model_with_no_preprocessing_are_only_resized(home, tmp_path):
    means = fl.layers.Pooling("average", "global")(fl.Input("pixels", (3, 4, 4)))
    model = fl.Model(fl.Net(fl.layers.Accuracy()(means, fl.Input("label"))))
    model.classes = ["red", "green", "blue"]
    model.save(tmp_path / "model.safetensors")
    assert figures(tmp_path, home / "photos")["confusion"] == [[0, 0, 9], [0, 2, 1], [1, 1, 10], [2, 2, 10]]


def test_an_rbm_is_measured_on_the_test_part_of_a_folder(tmp_path):
    train, test = (part | fl.parsers.Image(scale=1 / 255) for part in fl.data.train_test(SAMPLE, batch_size=100))
    net, algorithm = fl.Net(fl.layers.RBM(4)(fl.Input("image", (1, 28, 28)))), fl.optim.ContrastiveDivergence()
    fl.Job(net, train=train, test=test, optimizer=fl.optim.SGD(0.1), steps=2, algorithm=algorithm).run(tmp_path)
    loss = pytest.approx(read_metrics(tmp_path)[-1]["loss"], rel=1e-5)
    assert figures(tmp_path, SAMPLE) == {"records": 1000, "loss": loss, "classes": [], "confusion": []}


def test_numbers_go_in_as_they_are_with_a_notice(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 5, 2)).astype(np.float32)
    fl.data.write_tar(tmp_path / "points.tar", fl.data.Arrays({"x": x, "y": y}))
    model = fl.Model(fl.Net(fl.layers.EuclideanLoss()(fl.layers.ReLU()(fl.Input("x", (2,))), fl.Input("y", (2,)))))
    model.save(tmp_path / "model.safetensors")
    result = invoke("eval", tmp_path, "--data", tmp_path / "points.tar", "--json")
    assert json.loads(result.stdout)["loss"] == pytest.approx(np.square(x.clip(0) - y).sum() / 10)
    assert "x: the model records no preprocessing" in result.stderr


def test_eval_names_what_is_wrong(home, photos, tmp_path):
    assert "the net needs 'label'" in refusal(home / "run", photos / "red")
    (photos / "list.txt").write_text("red/1.png 7\n")
    assert "red/1.png has 7" in refusal(home / "run", photos / "list.txt")
    (photos / "green" / "3.png").write_bytes(b"damaged")
    assert "green/3.png: " in refusal(home / "run", photos)
    fl.Model(fl.Net(fl.layers.ReLU()(fl.Input("image", (3, 6, 6))))).save(tmp_path / "model.safetensors")
    assert "has no loss" in refusal(tmp_path, photos)


def test_report_writes_where_it_is_told(home, tmp_path):
    assert invoke("report", home / "run").stdout == f"Wrote {home / 'run' / 'report.html'}\n"
    invoke("report", home / "run", "--output", tmp_path / "page.html")
    assert "red/0.png" in (tmp_path / "page.html").read_text("utf-8")
    assert "does not exist" in invoke("report", tmp_path / "nowhere", status=1).stderr


def test_inspect_draws_a_source_around_its_bad_records(photos, tmp_path):
    (photos / "blue" / "0.png").write_bytes(b"damaged")
    result = invoke("inspect", photos, "--json", "--sheet", tmp_path / "sheet.png", status=1)
    assert len(json.loads(result.stdout)["bad_records"]) == 1
    corner = np.asarray(PIL.Image.open(tmp_path / "sheet.png"))[60:140, 10:140]
    assert corner.mean((0, 1)) == pytest.approx(COLORS["blue"], abs=10)


def test_an_lmdb_of_unknown_colour_order_is_drawn_as_caffes(home, tmp_path):
    invoke("pack", home / "photos", tmp_path / "db", "--encoding", "raw", "--color", "bgr")
    (tmp_path / "db" / "flowlayers.json").unlink()
    assert "BGR" in invoke("inspect", tmp_path / "db", "--sheet", tmp_path / "sheet.png").stderr
    corner = np.asarray(PIL.Image.open(tmp_path / "sheet.png"))[60:140, 10:140]
    assert corner.mean((0, 1)) == pytest.approx(COLORS["blue"], abs=10)


def test_inspect_draws_a_jobs_training_stream(home, tmp_path):
    job, sheet = (home / "job.py", "--data", home / "photos"), ("--sheet", tmp_path / "sheet.png")
    invoke("inspect", *job, *sheet, "--set", "size=2")
    assert len(np.unique(np.asarray(PIL.Image.open(sheet[1]))[8:148, 8:148].reshape(-1, 3), axis=0)) == 4
    assert "takes --sheet" in invoke("inspect", *job, status=2).stderr
    assert "go with a job" in invoke("inspect", home / "photos", *job[1:], status=2).stderr
    assert "must end in .png" in invoke("inspect", *job, "--sheet", "sheet.jpg", status=1).stderr
