from types import SimpleNamespace

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DeviceError, DivergedError
from flowlayers.kernels import cuda as back_end
from flowlayers.kernels.device import open_device
from flowlayers.kernels.views import channels_last
from flowlayers.training.runs.journal import read_metrics

L = fl.layers
PIXELS = np.random.default_rng(0).integers(256, size=(10, 2, 3, 3), dtype=np.uint8)


@pytest.fixture
def gpu():
    return open_device("cuda")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
def test_batches_stay_valid_while_held_and_bytes_cross_as_bytes(gpu, dtype):
    upload, view = gpu.uploader({"x"}, depth=1), gpu.array((1, 2, 3, 3), order=channels_last(4))
    held = [upload({"x": image[None].astype(dtype), "key": "text"}) for image in PIXELS]
    for image, batch in zip(PIXELS, held, strict=True):
        gpu.write(view, batch["x"])
        np.testing.assert_array_equal(gpu.read(view)[0], image)
    assert (held[0]["key"], held[0]["x"].slot.device.dtype) == ("text", np.uint8 if dtype is np.uint8 else np.float32)


def test_the_ring_is_reused_and_ordered_by_events(gpu, monkeypatch):
    from flowlayers.kernels.cuda import uploading

    log, slots, real = [], set(), uploading.Slot.__init__

    def spied(name, event):
        def call(method):
            return lambda *stream: (log.append((name, method, *stream)), getattr(event, method)(*stream))

        return SimpleNamespace(**{method: call(method) for method in ("record", "wait", "synchronize")})

    def make(slot, size, dtype):
        real(slot, size, dtype)
        slot.filled, slot.emptied = spied("filled", slot.filled), spied("emptied", slot.emptied)
        slots.add(slot)

    monkeypatch.setattr(uploading.Slot, "__init__", make)
    upload, view = gpu.uploader({"x"}, depth=1), gpu.array((2, 3, 3))
    for image in PIXELS:
        log.clear()
        gpu.write(view, upload({"x": image})["x"])
    assert len(slots) == 4
    order = ["filled synchronize", "emptied synchronize", "filled record", "filled wait", "emptied record"]
    assert [" ".join(entry[:2]) for entry in log] == order
    assert log[2][2] is not log[3][2] is log[4][2]  # Copies have a stream of their own.


def job(images=PIXELS, **settings):
    source = fl.data.Arrays({"image": images, "label": np.arange(10) % 2}, batch_size=4)
    stream = source | fl.parsers.Image(dtype=images.dtype.name) | fl.parsers.Label()
    x = L.Power(0.5, scale=1 / 255, name="root")(fl.Input("image", (2, 3, 3)))
    x = L.Dropout(0.2)(L.ReLU()(L.Convolution(2, 2)(x)))
    net = fl.Net(L.SoftmaxLoss()(L.InnerProduct(2, name="scores")(x), fl.Input("label")))
    return fl.Job(net, train=stream, optimizer=fl.optim.SGD(0.1, 0.9), **{"steps": 4, "test": stream, **settings})


def test_a_job_matches_the_cpu_and_reads_only_when_it_logs(gpu, tmp_path, monkeypatch):
    reads, real = [], type(gpu).read
    monkeypatch.setattr(type(gpu), "read", lambda self, view: (reads.append(view), real(self, view))[1])
    seen = []
    for device in ("cpu", "cuda"):
        job(callbacks=[lambda progress: seen.append(len(reads))]).run(tmp_path / device, device=device, quiet=True)
    assert seen[-4:-1] == [0, 0, 0] and seen[-1] > 0
    for on_cpu, on_gpu in zip(read_metrics(tmp_path / "cpu"), read_metrics(tmp_path / "cuda"), strict=True):
        assert (on_gpu["loss"], on_gpu["accuracy"]) == pytest.approx((on_cpu["loss"], on_cpu["accuracy"]), rel=1e-5)


def test_a_nan_between_logs_stops_the_updates_and_is_traced_to_its_step_and_layer():
    images = PIXELS.astype(np.float32)
    images[5] = -1
    models = []
    with pytest.raises(DivergedError, match="after 1 updates: it arose in root"):
        job(images, callbacks=[lambda progress: models.append(progress.model)]).run(device="cuda", quiet=True)
    one_step = job(steps=1, test=None).run(device="cpu", quiet=True)
    assert (len(models), models[0].step) == (3, 1)
    np.testing.assert_allclose(models[0].parameters["scores.weight"], one_step.parameters["scores.weight"], atol=1e-6)


def test_too_little_memory_is_explained(gpu, monkeypatch):
    from flowlayers.kernels.cuda.toolkit import cuda

    def refuse(*_):
        raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(cuda, "device_array", refuse)
    with pytest.raises(DeviceError, match="too little free memory for 4 MiB more; use a smaller batch"):
        gpu.allocate(2**20, 0)


def test_a_missing_extra_and_a_newer_numpy_are_explained(monkeypatch):
    def absent(name):
        raise back_end.metadata.PackageNotFoundError(name)

    for version, advice in ((absent, "`cuda` extra"), ({"numba-cuda": "0.30.4", "numpy": "2.5.0"}.get, "numpy<2.5")):
        monkeypatch.setattr(back_end.metadata, "version", version)
        with pytest.raises(DeviceError, match=advice):
            open_device("cuda")
        assert str(open_device("auto")).startswith("cpu")
