import csv
import gzip
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.tools.demo import SAMPLE
from flowlayers.training.run_folder import read_metrics
from tests.training import job_file

LENET = Path(__file__).resolve().parents[2] / "pipelines" / "lenet.py"


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def succeeds(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result


def refusal(*arguments):
    result = invoke(*arguments)
    assert result.exit_code != 0
    return result.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    assert "training on cpu" in succeeds("demo", "--out", out).stderr
    return out


def test_the_demo_learns_and_its_model_names_a_picture(demo):
    assert read_metrics(demo)[-1]["accuracy"] > 0.8
    assert (
        succeeds("predict", demo / "model.safetensors", demo / "data" / "ankle-boot.png").stdout.split("\t")[1]
        == "ankle boot"
    )
    assert "already holds a run" in refusal("demo", "--out", demo)


def test_pixels_parsed_arrays_and_image_files_give_the_same_scores(demo, tmp_path):
    pixels = np.stack([fl.data.train_test(SAMPLE)[1][k]["image"].reshape(28, 28) for k in range(2)])
    np.save(tmp_path / "pixels.npy", pixels)
    np.save(tmp_path / "parsed.npy", (pixels[:, None] - 73.0) / 90)
    (tmp_path / "pictures").mkdir()
    for k, image in enumerate(pixels):
        cv2.imwrite(str(tmp_path / "pictures" / f"{k}.png"), np.dstack([image] * 3))
    succeeds(
        "predict",
        demo,
        *(tmp_path / name for name in ("pixels.npy", "parsed.npy", "pictures")),
        "--output",
        tmp_path / "o.npz",
    )
    scores = np.load(tmp_path / "o.npz")["scores"]
    np.testing.assert_allclose(scores, np.tile(scores[:2], (3, 1)), atol=1e-4)
    assert scores.shape == (6, 10)


def test_names_in_a_csv_stay_text(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo / "data" / "ankle-boot.png", '=SUM(1,"é").png')
    succeeds("predict", demo, '=SUM(1,"é").png', "--output", "out.csv")
    header, row = csv.reader(Path("out.csv").read_text("utf-8").splitlines())
    assert (header[:4], row[:2]) == (
        ["input", "class", "probability", "scores[0]"],
        ['\'=SUM(1,"é").png', "ankle boot"],
    )


def test_idx_files_and_lmdbs_train_alike_and_flags_take_effect(demo, tmp_path):
    unzipped = tmp_path / "unzipped"
    unzipped.mkdir()
    for file in SAMPLE.glob("*.gz"):
        (unzipped / file.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(file.read_bytes()))
    losses = []
    for number, (data, seed) in enumerate([(SAMPLE, 1), (unzipped, 1), (demo / "data", 1), (SAMPLE, 2)]):
        flags = ["--steps", 6, "--log-every", 3, "--seed", seed, "--set", "batch_size=8", "--threads", 1]
        succeeds("train", LENET, "--data", data, "--out", tmp_path / str(number), *flags)
        losses.append([line["loss"] for line in read_metrics(tmp_path / str(number))])
    assert losses[0] == losses[1] == losses[2] != losses[3]
    assert len(losses[0]) == 3


def test_each_run_gets_a_new_folder_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeeds("train", LENET, "--data", SAMPLE, "--steps", 30)
    succeeds("train", LENET, "--data", SAMPLE, "--steps", 1, "--weights", "runs/lenet/model.safetensors")
    first, second = (read_metrics(Path("runs", name))[0]["loss"] for name in ("lenet", "lenet-2"))
    assert second < first


def write_database(folder, values):
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for number, value in enumerate(values):
            transaction.put(b"key%d" % number, value)


def write_images(folder, side, label):
    fl.data.write_lmdb(folder, [{"image": np.zeros((1, side, side), np.uint8), "label": label}] * 3)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda folder: None, ["no train set"]),
        (lambda folder: write_database(folder, []), ["train", "no records"]),
        (lambda folder: write_database(folder, [b"\xff\xff no datum"]), ["train", "key0"]),
        (lambda folder: write_images(folder, 28, 10), ["loss: expects labels from 0 to 9", "train", "has 10"]),
        (lambda folder: write_images(folder, 32, 1), ["ip1", "pool2 gives (64, 50, 5, 5)"]),
    ],
)
def test_bad_data_gives_one_line_that_names_the_place(tmp_path, write, words):
    write(tmp_path / "train")
    write_images(tmp_path / "test", 28, 1)
    message = refusal("train", LENET, "--data", tmp_path, "--out", tmp_path / "out", "--steps", 2)
    assert [word for word in words if word not in message] == [], message


def test_bad_arguments_are_explained(demo, tmp_path):
    (tmp_path / "empty.py").touch()
    (tmp_path / "broken.png").write_text("no picture")
    assert "nowhere does not exist" in refusal("train", LENET, "--data", "nowhere")
    assert "absent.py does not exist" in refusal("train", "absent.py")
    assert "defines no function build" in refusal("train", tmp_path / "empty.py")
    assert "needs --data" in refusal("train", LENET)
    assert "batch_size" in refusal("train", LENET, "--data", SAMPLE, "--set", "batch=3")
    assert "NAME=VALUE" in refusal("train", LENET, "--set", "batch")
    assert "broken.png" in refusal("predict", demo, tmp_path / "broken.png")
    assert ".npz or .csv" in refusal("predict", demo, tmp_path / "broken.png", "--output", "out.txt")


def test_ctrl_c_ends_a_run_without_a_traceback(tmp_path):
    command = [
        sys.executable,
        "-m",
        "flowlayers",
        "train",
        LENET,
        "--data",
        SAMPLE,
        "--out",
        tmp_path,
        "--log-every",
        "1",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 3") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        rest = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in rest) == (130, False)
    assert len(read_metrics(tmp_path)) >= 3


def test_help_imports_nothing_heavy():
    script = "import sys, flowlayers.cli; print(sorted({'numpy', 'numba', 'trio', 'cv2'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_resume_finds_the_latest_run_and_summary_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(*arguments):
        result = CliRunner().invoke(main, ["train", job_file.__file__, "--device=cpu", *arguments])
        assert result.exit_code == 0, result.output
        return result.output

    assert "BridgeSrc" in train("--summary", "--ranks=2", "--set=way=hybrid") and not Path("runs").exists()
    assert "into runs/job_file; no checkpoint to resume from" in train("--steps=2", "--resume")
    train("--steps=3")
    Path("runs/job_file-3").mkdir()  # As a start that fails leaves it.
    assert "resuming after step 3" in train("--steps=4", "--resume", "--ranks=2")
    assert {path.name: read_metrics(path)[-1]["step"] for path in Path("runs").iterdir() if any(path.iterdir())} == {
        "job_file": 2,
        "job_file-2": 4,
    }


@pytest.mark.parametrize(("field", "warns"), [("image", True), (None, True), ("label", True), ("other", False)])
def test_predict_warns_of_a_map_that_it_cannot_repeat(field, warns, tmp_path):
    job = job_file.build()
    model = fl.Model(job.net, device="cpu")
    model.preprocessing = (job.test | fl.parsers.Map(abs, field=field)).preprocessing()
    model.save(tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", np.zeros((1, 1, 8, 8), np.uint8))
    result = CliRunner().invoke(main, ["predict", str(tmp_path), str(tmp_path / "x.npy"), "--device=cpu"])
    assert result.exit_code == 0 and ("went through a Map" in result.output) == warns
