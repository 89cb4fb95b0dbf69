"""`eval` reads data as the run read its own, and says when that is what the model has learnt from."""

import json
import shutil

import pytest

import flowlayers as fl
from tests.finetune.sets import TINY, classification, invoke, listed, mask_pairs, picture, save, write_rows


def finetune(data, *settings):
    settings = (f"backbone={TINY}", "size=32", "epochs=1", "audit=false", *settings)
    invoke("train", "finetune", "--data", data, "--out", "run", *(f"--set={each}" for each in settings))


def _masks(folder):
    mask_pairs(folder / "images", folder / "truth", 6)
    return ["masks=truth"]


def _tags(folder):
    listed(folder, ["words", "note"], [["b a", "x"], ["b", "y"], ["a", "z"]] * 2)
    return ["label=words", "classes=a,b"]


def _unusual_columns(folder):
    save(folder / "a.png", picture(0))
    write_rows(folder / "set.csv", [["scan", "label", "grade"], *(["a.png", "other", "pq"[k % 2]] for k in range(6))])
    return ["image=scan", "label=grade"]


def _classes_like_masks(folder):
    mask_pairs(folder / "photos", folder / "labels", 3)
    return ["task=classification"]


def _field(folder):
    records = [{"image": save(folder / "a.png", picture(k)).read_bytes(), "kind": k % 2} for k in range(6)]
    (folder / "a.png").unlink()
    fl.data.write_tar(folder / "set.tar", records)
    return ["label=kind"]


@pytest.mark.parametrize("write", [_masks, _tags, _unusual_columns, _classes_like_masks, _field])
def test_the_settings_of_a_run_hold_for_its_own_data_and_for_more_like_it(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finetune("data", *write(tmp_path / "data"))
    shutil.copytree("data", "more")
    monkeypatch.chdir(tmp_path / "run")
    own, more = (invoke("eval", ".", "--data", f"../{name}", "--json") for name in ("data", "more"))
    assert json.loads(own.stdout) == json.loads(more.stdout) and json.loads(own.stdout)["records"] == 6
    assert "flatter" in own.stderr and "flatter" not in more.stderr


def test_only_the_training_part_flatters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finetune(classification(tmp_path / "data"))
    said = [
        invoke("eval", "run/model.safetensors", "--data", each).stderr for each in ("data", "data/test", "data/train")
    ]
    assert ["flatter" in each for each in said] == [False, False, True]
