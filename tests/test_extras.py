"""A missing extra is named, with the command that installs it."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import flowlayers as fl
from flowlayers.backends.opening import open_device
from flowlayers.errors import DeviceError, SettingError

PROJECT = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text("utf-8"))["project"]


def model():
    return fl.Model(fl.Net(fl.layers.InnerProduct(2)(fl.Input("x", (3,)))), device="cpu")


def command(name):
    assert name in PROJECT["optional-dependencies"]
    return f"needs the `{name}` extra.*" + re.escape(f"pip install '.[{name}]'")


@pytest.mark.parametrize(
    ("name", "module", "use"),
    [
        ("onnx", "onnx", lambda: fl.interop.save(model(), "a.onnx")),
        ("hdf5", "h5py", lambda: fl.interop.save(model(), "a.h5")),
        ("hdf5", "h5py", lambda: fl.interop.load("there.h5")),
        ("parquet", "pyarrow.parquet", lambda: fl.data.Table("there.parquet")),
        ("remote", "fsspec", lambda: fl.data.Tar("memory://a.tar")),
        ("remote", "fsspec.implementations.http", lambda: fl.data.Shard("http:///shard.dat")),
        ("testing", "hypothesis.strategies", lambda: fl.testing.arrays()),
    ],
)
def test_a_missing_extra_is_named(name, module, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("there.h5").touch()
    Path("there.parquet").touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SettingError, match=command(name)):
        use()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["there.h5", "there.parquet"]


def test_a_missing_cuda_extra_is_named(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(DeviceError, match=command("cuda")):
        open_device("cuda")


def test_a_protocol_that_the_extra_lacks_names_its_own_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(SettingError, match="s3fs") as raised:
        fl.data.Tar("s3://bucket/a.tar")
    assert "extra" not in str(raised.value)
