import numpy as np
import pytest

import flowlayers as fl
from flowlayers.backends.opening import open_device
from flowlayers.compiler.views import channels_last
from flowlayers.errors import DivergedError
from flowlayers.training.run_folder import read_metrics

L = fl.layers
PIXELS = np.random.default_rng(0).integers(256, size=(10, 2, 3, 3), dtype=np.uint8)


@pytest.fixture
def gpu():
    return open_device("cuda")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
def test_batches_stay_valid_while_held_and_bytes_cross_as_bytes(gpu, dtype):
    upload, view = gpu.uploader({"x"}, depth=1), gpu.array((1, 2, 3, 3), order=channels_last(4))
    whole = gpu.array((1, 2, 3, 3), order=channels_last(4), dtype=np.dtype(np.int32))
    held = [upload({"x": image[None].astype(dtype), "key": "text"}) for image in PIXELS]
    for image, batch in zip(PIXELS, held, strict=True):
        for target in (view, whole):
            gpu.write(target, batch["x"])
            np.testing.assert_array_equal(gpu.read(target)[0], image)
    assert (held[0]["key"], held[0]["x"].slot.pinned.dtype) == ("text", np.int32 if dtype is np.int64 else dtype)


def test_the_ring_is_reused_while_the_gpu_is_behind(gpu):
    upload, views, slots = gpu.uploader({"x"}, depth=1), [gpu.array((2, 3, 3)) for _ in PIXELS], set()
    for image, view in zip(PIXELS, views, strict=True):
        upload({"x": 255 - image})  # A batch that is dropped unread.
        batch = upload({"x": image})
        slots.add(batch["x"].slot)
        gpu.write(view, batch["x"])
    np.testing.assert_array_equal([gpu.read(view) for view in views], PIXELS)
    assert len(slots) <= 4


def test_two_devices_may_read_one_batch(gpu):
    upload, devices = gpu.uploader({"x"}, depth=1), (gpu, open_device("cuda"))
    views = [[device.array((2, 3, 3)) for _ in PIXELS] for device in devices]
    for number, image in enumerate(PIXELS):
        batch = upload({"x": image})
        for device, own in zip(devices, views, strict=True):
            device.write(own[number], batch["x"])
    for device, own in zip(devices, views, strict=True):
        np.testing.assert_array_equal([device.read(view) for view in own], PIXELS)


def test_the_host_may_change_an_array_as_soon_as_it_is_written(gpu):
    sizes = [3, 7, 100, 7, 2**22 + 1, 50, 9, 8, 200, 5]
    views, values = [gpu.array((size,)) for size in sizes], np.empty(max(sizes), np.float32)
    for number, view in enumerate(views):
        values[:] = number
        gpu.write(view, values[: view.shape[0]])
    assert [set(np.unique(gpu.read(view))) for view in views] == [{number} for number in range(len(sizes))]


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
