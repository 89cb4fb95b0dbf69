import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.model.reviews import review_for
from flowlayers.report.curves import MOST_POINTS
from flowlayers.training.run_folder import read_metrics

CLASSES = ["<script>alert(1)</script>", 'b" onload="x', "caf\udce9 & 猫"]
LAYER = "</text><i>conv"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("runs") / "<run>"
    records = {"image": random.integers(256, size=(60, 3, 6, 6), dtype=np.uint8), "label": np.arange(60) % 3}
    source = fl.data.Arrays(records, classes=CLASSES, batch_size=10)
    train, test = (
        part | fl.parsers.Image(scale=1 / 256, color="bgr") | fl.parsers.Label() for part in source.split(0.5)
    )
    x = fl.layers.ReLU()(fl.layers.Convolution(4, kernel=3, name=LAYER)(fl.Input("image", (3, 6, 6))))
    net = fl.Net(fl.layers.SoftmaxLoss()(fl.layers.InnerProduct(3, name="scores")(x), fl.Input("label")))
    fl.Job(net, train=train, test=test, optimizer=fl.optim.SGD(0.1), steps=6, log_every=2).run(folder, quiet=True)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def write_metrics(folder, lines):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_every_section_shows_the_runs_own_figures(finished, page_of):
    page, last = page_of(finished), read_metrics(finished)[-1]
    facts = json.loads((finished / "run.json").read_text())
    assert page.omitted == {}
    assert f"test accuracy {last['accuracy']:.1%}" in page.text("header")
    right = round(30 * last["accuracy"])
    assert f"{right} of 30 test records" in page.text("confusion")
    assert sum(int(cell.text) for cell in page["confusion"].findall(".//g/text")) == 30
    assert len(page.pictures("mistakes")) == min(30 - right, 24)
    assert [row[0] for row in page.rows("stages")] == [stage["name"] for stage in facts["stages"]]
    assert facts["diagnosis"] in page.text("stages")
    assert {LAYER, "scores"} < {row[0] for row in page.rows("layer_times")}
    assert "image 10\N{MULTIPLICATION SIGN}3" in page.text("layer_times")
    weight = fl.load(finished).parameters["scores.weight"]
    (row,) = (row for row in page.rows("weights") if row[0] == "scores.weight")
    assert [float(row[k]) for k in (3, 5, 7)] == pytest.approx([weight.std(), weight.min(), weight.max()], rel=0.01)


def test_names_stay_text_and_nothing_is_fetched(finished, page_of):
    page = page_of(finished)
    assert [row[0] for row in page.rows("confusion")] == [*CLASSES[:2], "caf? & 猫"]
    assert LAYER in page.text("graph")
    assert page.root.find(".//h1").text == "<run>"
    for element in page.root.iter():
        assert element.tag not in ("script", "link") and "onload" not in element.attrib
        assert element.get("src", "data:").startswith("data:") and element.get("href", "#").startswith("#")


def test_filters_of_a_bgr_net_have_their_true_colours_and_bad_weights_are_named(run, page_of):
    model, weight = fl.load(run), np.zeros((4, 3, 3, 3))
    weight[0, 0, 1, 2], weight[1] = 2, np.nan
    model.parameters[f"{LAYER}.weight"] = weight
    model.save(run / "model.safetensors")
    page = page_of(run)
    assert page.pictures("filters")[0][1].tolist() == [[128, 128, 128], [128, 128, 128], [128, 128, 255]]
    assert "27 not finite" in page.rows("weights")[0][0]


def test_a_run_that_is_still_going_shows_its_newest_checkpoint(run, page_of):
    model = fl.load(run)
    shutil.rmtree(run / "checkpoints", ignore_errors=True)
    for model.step in (4, 2):
        model.save(run / "checkpoints" / f"step-{model.step:08}.safetensors")
    (run / "model.safetensors").unlink()
    (run / "run.json").unlink()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"phase": "train", "step": 8, "lo')
    page = page_of(run)
    assert "unfinished" in page.text("header") and "At step 4," in page.text("weights")
    assert page.omitted.keys() == {"confusion", "mistakes", "stages"}
    assert "no run.json" in page.omitted["stages"]


def test_a_run_that_was_resumed_past_its_model_is_unfinished(run, page_of):
    model = fl.load(run)
    model.step = 8
    model.save(run / "checkpoints" / "step-00000008.safetensors")
    write_metrics(run, [*read_metrics(run), {"phase": "train", "step": 10, "loss": 1}])
    page = page_of(run)
    assert "unfinished" in page.text("header") and "At step 8," in page.text("weights")


def test_a_run_that_has_only_begun_says_why_it_shows_nothing(tmp_path, page_of):
    write_metrics(tmp_path, [])
    omitted = page_of(tmp_path).omitted
    assert len(omitted) == 8 and "no metrics" in omitted["curves"] and "no checkpoint" in omitted["graph"]


def test_a_damaged_model_costs_only_its_sections(run, page_of, caplog):
    (run / "model.safetensors").write_bytes(b"damaged")
    omitted = page_of(run).omitted
    assert omitted.keys() == {"layer_times", "graph", "filters", "weights"}
    assert "cannot be read as a safetensors file" in omitted["graph"] and omitted["graph"] in caplog.text


def test_a_long_curve_is_thinned_but_keeps_its_spike(tmp_path, page_of):
    losses = {777: 9.0, 778: float("nan")}
    write_metrics(tmp_path, ({"phase": "train", "step": k, "loss": losses.get(k, 1.0)} for k in range(100_000)))
    chart = page_of(tmp_path)["curves"]
    line, band = (
        [p.split(",") for p in chart.find(f".//{kind}").get("points").split()] for kind in ("polyline", "polygon")
    )
    heights = {text.text: float(text.get("y")) - 4 for text in chart.iter("text")}
    assert len(line) == MOST_POINTS
    assert min(float(y) for _, y in band) == pytest.approx((heights["8"] + heights["10"]) / 2, abs=0.2)


@pytest.mark.parametrize("values", [[0, 0], [-3, -3], [5, 5], [1e-30, 1e30], [-2, 7], [1, 1 + 1e-12]])
def test_any_curve_stays_inside_its_chart(tmp_path, page_of, values):
    write_metrics(tmp_path, ({"phase": "train", "step": k, "loss": value} for k, value in enumerate(values)))
    dots = page_of(tmp_path)["curves"].findall(".//circle")
    assert len(dots) == 2 and all(0 < float(dot.get("cx")) < 400 and 0 < float(dot.get("cy")) < 240 for dot in dots)


def test_a_thousand_classes_make_a_small_page_that_names_the_trouble(run, page_of):
    net = fl.Net(fl.layers.SoftmaxLoss()(fl.Input("scores", (1000,)), fl.Input("label")))
    review = review_for(
        SimpleNamespace(net=net, classes=[f"class {k}" for k in range(1000)], preprocessing=None), "test"
    )
    guesses = np.where(np.arange(1000) == 700, 3, np.arange(1000))
    review.add({"label": np.arange(1000)}, {"scores": np.eye(1000)[guesses]})
    facts = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(facts | {"review": facts["review"] | review.findings.to_json()}))
    page = page_of(run)
    assert page.rows("confusion")[0] == ["class 700", "1", "0.0%", "-", "0.0%"]
    assert page.rows("confusion")[-1] == ["class 700", "class 3", "1"]
    assert page.rows("mistakes")[0][1:3] == ["class 700", "class 3"]
    (matrix,) = page.pictures("confusion")
    assert np.argwhere(matrix[..., 0] > matrix[..., 2]).tolist() == [[175, 0]]
    assert (run / "report.html").stat().st_size < 100_000


@pytest.mark.parametrize("kind", ["regression", "segmentation", "rbm"])
def test_other_nets_omit_what_they_lack(kind, tmp_path, page_of):
    random, image = np.random.default_rng(0), fl.Input("image", (2, 4, 4))
    fields = {"image": random.random((8, 2, 4, 4)), "mask": random.integers(2, size=(8, 4, 4)), "x": np.ones((8, 3))}
    end = {
        "regression": fl.layers.EuclideanLoss()(fl.layers.InnerProduct(3)(x := fl.Input("x", (3,))), x),
        "segmentation": fl.layers.SoftmaxLoss()(fl.layers.Convolution(2, 3, pad=1)(image), fl.Input("mask", (4, 4))),
        "rbm": fl.layers.RBM(5)(image),
    }[kind]
    stream = fl.data.Arrays(fields, batch_size=8) | fl.Prefetch()
    algorithm = fl.optim.ContrastiveDivergence() if kind == "rbm" else None
    job = fl.Job(fl.Net(end), train=stream, test=stream, optimizer=fl.optim.SGD(0.1), steps=1, algorithm=algorithm)
    job.run(tmp_path, quiet=True)
    page = page_of(tmp_path)
    lacking = {"regression": {"confusion", "mistakes", "filters"}, "rbm": {"confusion", "mistakes"}}
    assert page.omitted.keys() == lacking.get(kind, set())
    assert "IoU" in page.text("metrics") if kind == "segmentation" else "one class" in page.omitted["confusion"]
    assert len(page.pictures("filters")) == {"regression": 0, "segmentation": 4, "rbm": 10}[kind]


@pytest.mark.parametrize("count", [1000, 1001])
def test_a_plain_job_keeps_the_scores_of_at_most_1000_numbers(count, tmp_path):
    loss = fl.layers.EuclideanLoss()(fl.layers.InnerProduct(count)(fl.Input("x", (2,))), fl.Input("label", (count,)))
    stream = fl.data.Arrays({"x": np.ones((4, 2)), "label": np.ones((4, count))}, batch_size=4) | fl.Prefetch()
    fl.Job(fl.Net(loss), train=stream, test=stream, optimizer=fl.optim.SGD(0.1), steps=1).run(tmp_path, quiet=True)
    assert (json.loads((tmp_path / "run.json").read_text())["review"] is None) == (count > 1000)


def test_bad_input_is_named(run):
    with pytest.raises(DataError, match=r"holds no metrics\.jsonl"):
        fl.report.write(run.parent)
    with pytest.raises(SettingError, match=r"must end in \.html"):
        fl.report.write(run, run / "model.safetensors")
    (run / "metrics.jsonl").write_text('{"phase": "train", "step": 1}\n[]\n')
    with pytest.raises(DataError, match="line 2"):
        fl.report.write(run)
    (run / "run.json").write_text('{"version": 2}')
    with pytest.raises(DataError, match="has version 2"):
        fl.report.write(run)
