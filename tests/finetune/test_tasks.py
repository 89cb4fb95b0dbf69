"""Each task from its files to a deployed model, by the commands alone."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import PIL.Image
import pytest
from sklearn import metrics

import flowlayers as fl
from flowlayers.errors import DataError
from flowlayers.training.run_folder import read_metrics
from tests.finetune.sets import NAMES, PALETTE, invoke

LEAST = {"classification": ("accuracy", 0.9), "multilabel": ("mean_average_precision", 0.9)}
LEAST |= {"regression": ("r2", 0.7), "segmentation": ("mean_iou", 0.7)}


def held_out(task, data):
    """The test part's files and their true targets, read without flowlayers."""
    if task == "classification":
        files = sorted(data.glob("test/*/*.png"))
        return files, [file.parent.name for file in files]
    if task == "segmentation":
        files = sorted(data.glob("test/images/*.png"))
        return files, [np.asarray(PIL.Image.open(data / "test/masks" / file.name)) for file in files]
    rows = list(csv.reader((data / "test.csv").read_text().splitlines()))[1:]
    labels = [[name in row[1] for name in NAMES] if task == "multilabel" else list(map(float, row[1:])) for row in rows]
    return [data / row[0] for row in rows], np.array(labels)


def evaluated(model, data):
    return json.loads(invoke("eval", model, "--data", data, "--json").stdout)


def test_the_task_is_printed_and_learnt(trained):
    task, _, run, said = trained
    metric, least = LEAST[task]
    assert f"task: {task}" in said and re.search("a new (head|decoder)", said) and "not loaded" not in said
    assert [line["phase"] for line in read_metrics(run)].count("test") == 1
    assert read_metrics(run)[-1][metric] > least


def test_eval_repeats_the_runs_test_and_scikit_learn_agrees(trained):
    task, data, run, _ = trained
    found, (files, true) = evaluated(run, data), held_out(task, data)
    logged = {key: x for key, x in read_metrics(run)[-1].items() if key not in ("phase", "step", "seconds")}
    assert {key: found[key] for key in logged if "loss" not in key} == pytest.approx(
        {key: x for key, x in logged.items() if "loss" not in key}, rel=1e-4
    )
    predicted = fl.load(run).predict_files(files)
    if task == "regression":
        wanted = {"mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
        for key, measure in wanted.items():
            each = measure(true, predicted["scores"], multioutput="raw_values")
            assert [row[key] for row in found["numbers"]] == pytest.approx(each, rel=1e-4)
            assert found[key] == pytest.approx(measure(true, predicted["scores"]), rel=1e-4)
        return
    guesses = predicted.get("classes")
    if task == "multilabel":
        guesses = [[name in names for name in NAMES] for names in guesses]
        precision = metrics.average_precision_score(true, predicted["scores"])
        assert found["mean_average_precision"] == pytest.approx(precision)
    if task == "segmentation":
        true = np.concatenate([mask.ravel() for mask in true])
        guesses = np.array([0, 2, 3])[np.concatenate([mask.ravel() for mask in predicted["masks"]])][true != 255]
        true = true[true != 255]
        assert found["mean_iou"] == pytest.approx(metrics.jaccard_score(true, guesses, average="macro"), abs=1e-4)
    columns = zip(
        ("precision", "recall", "f1", "records"), metrics.precision_recall_fscore_support(true, guesses), strict=True
    )
    for key, values in columns:
        assert [row[key] for row in found["classes"]] == pytest.approx(values, abs=1e-4)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(true, guesses), abs=1e-4)
    assert re.search(r"recall +precision", invoke("eval", run, "--data", data).stdout)


def test_an_export_takes_uint8_pixels_and_keeps_its_task(trained, tmp_path):
    task, data, run, _ = trained
    model, files = fl.load(run), held_out(task, data)[0]
    invoke("convert", run, exported := tmp_path / "model.onnx", "--uint8")
    pixels = np.random.default_rng(0).integers(256, size=(5, 3, 32, 32), dtype=np.uint8)
    session = onnxruntime.InferenceSession(exported)
    ours = model.predict({"image": pixels})["scores"]
    np.testing.assert_allclose(session.run(["scores"], {"image": pixels})[0], ours, rtol=1e-6, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    first, again = model.predict_files(files), fl.load(exported).predict_files(files)
    assert first.keys() == again.keys() and first.get("classes") == again.get("classes")
    np.testing.assert_allclose(again["scores"], first["scores"], rtol=1e-6, atol=1e-4)
    metric = LEAST[task][0]
    assert evaluated(exported, data)[metric] == pytest.approx(read_metrics(run)[-1][metric], abs=1e-3)


def test_threads_predict_paths_and_bytes_alike(trained):
    task, data, run, _ = trained
    model, files = fl.load(run), held_out(task, data)[0]
    wanted = model.predict_files(files)
    with ThreadPoolExecutor(6) as pool:
        found = list(
            pool.map(lambda k: model.predict_files([files[k].read_bytes() if k % 2 else str(files[k])]), range(12))
        )
    np.testing.assert_allclose(
        np.concatenate([each["scores"] for each in found]), wanted["scores"][:12], rtol=1e-5, atol=1e-4
    )
    assert model.predict_files(files[0], outputs=["features"])["features"].shape == (1, 16)
    with pytest.raises(DataError, match="image 70: is not a JPEG"):
        model.predict_files([files[0]] * 70 + [b"text"])
    with pytest.raises(DataError, match=r"absent.png: cannot be read"):
        model.predict_files(["absent.png"])


def test_predict_says_what_the_task_asks_and_gives_embeddings(trained, tmp_path):
    task, data, run, _ = trained
    files = held_out(task, data)[0]
    found = fl.load(run).predict_files(files, outputs=["scores", "features"])
    lines = [line.split("\t") for line in invoke("predict", run, *files).stdout.splitlines()]
    invoke("predict", run, *files, "--embeddings", "--output", tmp_path / "out.csv")
    head, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    np.testing.assert_allclose(np.array(rows)[:, -16:].astype(float), found["features"], rtol=1e-5)
    if task == "classification":
        assert [line[1] for line in lines] == found["classes"] == [row[1] for row in rows]
    elif task == "multilabel":
        assert [sorted(line[1::2]) for line in lines] == found["classes"]
        assert head[:5] == ["input", "classes", *NAMES] and [row[1] for row in rows] == list(
            map("|".join, found["classes"])
        )
    elif task == "regression":
        assert lines[0][1::2] == ["=price", "depth"] and head[1:3] == ["'=price", "depth"]
        np.testing.assert_allclose(np.array(rows)[:, 1:3].astype(float), found["scores"], rtol=1e-6)
    else:
        assert sum(map(float, lines[0][2::2])) == pytest.approx(1, abs=0.002) and head[1:4] == ["0", "2", "3"]


def test_masks_are_written_as_the_training_masks_were(trained, tmp_path):
    task, data, run, _ = trained
    files = held_out(task, data)[0]
    if task != "segmentation":
        assert "gives no masks" in invoke("predict", run, files[0], "--output", tmp_path / "out", status=1).stderr
        return
    invoke("predict", run, data / "test/images", "--output", tmp_path / "out")
    for file, labels in zip(files, fl.load(run).predict_files(files)["masks"], strict=True):
        written = PIL.Image.open(tmp_path / "out" / file.name)
        assert (written.size, written.getpalette()) == (PIL.Image.open(file).size, PALETTE)
        np.testing.assert_array_equal(written, np.array([0, 2, 3])[labels])
    assert "exists already" in invoke("predict", run, files[0], "--output", tmp_path / "out", status=1).stderr
    onto_images = invoke("predict", run, files[0], "--output", files[0].parent, "--overwrite", status=1)
    assert "is one of the images" in onto_images.stderr


def test_the_report_has_the_sections_of_the_task(trained):
    task, _, run, _ = trained
    invoke("report", run)
    page = (run / "report.html").read_text()
    wanted = {"classification": "F1", "multilabel": "average precision", "regression": "R²", "segmentation": "Dice"}
    assert f">{wanted[task]}</th>" in page and "Likeliest wrong labels" in page and "Near-duplicates" in page
    assert ('alt="the guess"' in page) == (task == "segmentation") and "cannot be timed" not in page
