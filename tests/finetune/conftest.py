import pytest

from tests.finetune.sets import TINY, WRITERS, invoke


@pytest.fixture(autouse=True)
def own_features(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWLAYERS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", params=WRITERS)
def trained(request, tmp_path_factory):
    """(task, data, run, what the command said), for a tiny backbone that is trained with its head."""
    folder = tmp_path_factory.mktemp(request.param)
    data, run = WRITERS[request.param](folder / "data"), folder / "run"
    settings = (
        f"--set={each}" for each in (f"backbone={TINY}", "size=32", "frozen_stages=0", "epochs=30", "rate=0.004")
    )
    return request.param, data, run, invoke("train", "finetune", "--data", data, "--out", run, *settings).stderr
