"""`Model.predict` as a server uses it, and beside the command."""

import gc
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.tools.evaluate import evaluate
from tests.interop.writing import CPU, close, command, given, layer, noise, write

L = fl.layers
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 8, 8), np.uint8)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sliding(channels=16, **settings):
    x = L.Convolution(channels, 3, pad=1, name="first")(fl.Input("x", (channels, 8, 8)))
    x = L.Convolution(channels, 1, name="second")(L.ReLU()(L.BatchNorm()(x)))
    return fl.Model(fl.Net(L.Pooling("average", "global", name="y")(x)), **CPU | settings)


@pytest.mark.parametrize("threads", [1, 2])
def test_each_thread_gets_its_own_predictions(threads):
    model = sliding(threads=threads)
    inputs = [{"x": noise(1 + k % 3, 16, 20 + k % 5, 20, seed=k)} for k in range(20)]
    expected = [sliding(threads=threads).predict(each)["y"] for each in inputs[:4]]
    expected += [model.predict(each)["y"] for each in inputs[4:]]
    with ThreadPoolExecutor(4) as pool:
        for k, outputs in enumerate(pool.map(model.predict, inputs * 10)):
            close(outputs["y"], expected[k % 20], 0)


def test_a_prediction_sees_the_old_weights_or_the_new_and_never_a_mix():
    model, batch = sliding(), {"x": noise(4, 16, 20, 20)}
    versions = [sliding(seed=seed) for seed in (0, 1)]
    expected = [version.predict(batch)["y"] for version in versions]
    with ThreadPoolExecutor(2) as pool:
        swaps = pool.submit(lambda: [model.load_weights(versions[k % 2].parameters) for k in range(300)])
        while not swaps.done():
            y = model.predict(batch)["y"]
            assert any(np.array_equal(y, each) for each in expected)
    close(model.predict(batch)["y"], expected[1], 0)


def test_predictions_from_another_thread_leave_training_as_it_would_be():
    def train(model):
        for step in range(60):  # There are more sizes than plans, so that the threads evict each other's.
            model.forward({"x": noise(2, 16, 6 + step % 3, 6, seed=step)})
            model.backward({"y": noise(2, 16, 1, 1, seed=step)})
            model.update(fl.optim.SGD(0.01))

    alone, model, batches = sliding(), sliding(), [{"x": noise(1, 16, 4 + k, 6)} for k in range(10)]
    train(alone)
    with ThreadPoolExecutor(1) as pool:
        training, turns = pool.submit(train, model), itertools.cycle(batches)
        while not training.done():
            assert np.isfinite(model.predict(next(turns))["y"]).all()
        training.result()
    for batch in batches:
        close(model.predict(batch)["y"], alone.predict(batch)["y"], 0)


def test_the_search_for_where_a_loss_diverged_takes_its_turn(monkeypatch):
    model = fl.Model(fl.Net(L.EuclideanLoss()(L.ReLU()(fl.Input("x", (2,))), fl.Input("t", (2,)))), **CPU)
    forward, was_free = model._runner.forward, []

    def watched(*arguments):
        with ThreadPoolExecutor(1) as pool:
            was_free.append(pool.submit(model._store.lock.acquire, blocking=False).result())
        return forward(*arguments)

    monkeypatch.setattr(model._runner, "forward", watched)
    with pytest.raises(fl.errors.DivergedError):
        model.evaluate([{"x": [[1.0, 1.0]], "t": [[np.nan, 0.0]]}])
    assert was_free == [False, False]


def test_plans_that_share_memory_each_follow_the_weights():
    model, batches = sliding(), [{"x": noise(size, 16, 4 * size, 12)} for size in (3, 1, 9, 2)]
    for seed in (1, 2):
        plain = sliding(seed=seed, fuse=False)
        model.load_weights(plain.parameters)
        for batch in batches * 2:
            close(model.predict(batch)["y"], plain.predict(batch)["y"])


def memory_after(use, sizes):
    """The bytes that stay allocated, with no help from the garbage collector."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        model = sliding(128)
        for size in sizes:
            use(model, {"x": np.zeros((size[0], 128, size[1], 100), np.float32)})
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


def test_memory_is_that_of_the_largest_size_however_many_there_are():
    sizes = [(batch, height) for batch in (1, 2, 3) for height in range(94, 101, 2)]
    memory_after(fl.Model.predict, sizes)  # This compiles the kernels.
    largest = memory_after(fl.Model.predict, sizes[-1:])
    assert memory_after(fl.Model.predict, sizes) < 1.3 * largest
    assert memory_after(fl.Model.predict, sizes[::-1]) < 1.3 * largest


def test_the_memory_of_a_plan_that_is_dropped_is_freed_at_once():
    def use(model, batch):
        model.forward(batch, phase="test")

    sizes = [(1, height) for height in range(77, 101)]
    memory_after(use, sizes)
    assert memory_after(use, sizes) < 1.2 * memory_after(use, sizes[-8:])


def trained(parser, shape=(3, 4, 4)):
    stream = fl.data.Arrays({"image": PIXELS, "label": np.arange(6) % 2}, batch_size=6) | parser | fl.parsers.Label()
    scores = L.InnerProduct(2, weight=fl.Parameter(fl.init.Gaussian(0, 1e-2)), name="scores")(fl.Input("image", shape))
    net = fl.Net(L.SoftmaxLoss()(scores, fl.Input("label")))
    fl.Job(net, train=stream, optimizer=fl.optim.SGD(1e-6), steps=1).run("run", quiet=True, **CPU)
    return fl.load("run", **CPU), next(iter(stream.epoch(0)))


@pytest.mark.parametrize(
    ("parser", "shape"),
    [
        (fl.parsers.Image(mean=(120, 110, 100), std=60), (3, 8, 8)),
        (fl.parsers.Image(4, crop="center", mean=PIXELS.mean(0), scale=0.01), (3, 4, 4)),
        (fl.parsers.Image(4), (3, 4, 4)),
        (fl.parsers.Image(8, resize=12, crop="center"), (3, 8, 8)),
        (fl.parsers.Image(color="grey", scale=0.01), (1, 8, 8)),
        (fl.parsers.Image(4, resize=6, crop="center", dtype="uint8"), (3, 4, 4)),
    ],
)
def test_pixels_give_what_the_stream_gave_in_python_and_from_the_command(parser, shape):
    model, parsed = trained(parser, shape)
    expected = model.forward(parsed, phase="test")["scores"]
    close(model.predict(parsed)["scores"], expected)
    close(model.predict({"image": parsed["image"]})["scores"], expected)
    close(model.predict({"image": PIXELS}, batch_size=4)["scores"], expected)
    np.save("pixels.npy", PIXELS)
    assert command("predict", "run", "pixels.npy", "--output", "out.npz").exit_code == 0
    close(np.load("out.npz")["scores"], expected)


def test_uint8_goes_in_as_it_is_where_the_model_records_no_preprocessing():
    model = fl.Model(fl.Net(L.Identity(name="y")(fl.Input("x", (3, 4, 4)))), **CPU)
    close(model.predict({"x": PIXELS})["y"], PIXELS, 0)


def test_pixels_keep_their_size_if_the_stream_did_not_resize_and_the_net_slides():
    model = fl.Model(fl.Net(L.Identity(name="y")(fl.Input("image", (3, 4, 4)))), **CPU)
    model.preprocessing = (fl.data.Arrays({"image": PIXELS[..., :4, :4]}) | fl.parsers.Image(mean=9)).preprocessing()
    close(model.predict({"image": PIXELS})["y"], PIXELS - 9.0, 0)


@pytest.mark.parametrize("parser", [fl.parsers.Image(dtype="uint8"), fl.parsers.Image(mean=9)])
def test_pixels_keep_their_size_if_the_stream_did_not_resize_and_the_net_pools_any_size(parser):
    model = fl.Model(fl.Net(L.Pooling("max", "global", name="y")(fl.Input("image", (3, 4, 4)))), **CPU)
    model.preprocessing = (fl.data.Arrays({"image": PIXELS}) | parser).preprocessing()
    expected = PIXELS.max((2, 3), keepdims=True) - np.float32(parser.mean)
    close(model.predict({"image": PIXELS})["y"], expected, 0)
    model.save("model.safetensors")
    np.save("pixels.npy", PIXELS)
    command("predict", "model.safetensors", "pixels.npy", "--output", "out.npz")
    close(np.load("out.npz")["y"], expected, 0)


def test_a_model_of_the_first_release_does_not_crop_parsed_uint8_again():
    model = fl.Model(fl.Net(L.Identity(name="y")(fl.Input("image", (3, 4, 4)))), **CPU)
    stream = fl.data.Arrays({"image": PIXELS}, batch_size=6) | fl.parsers.Image(4, crop="center", dtype="uint8")
    model.preprocessing = stream.preprocessing()
    del model.preprocessing["fields"]["image"]["dtype"]  # That release did not record it.
    for pixels in (PIXELS[..., 2:6, 2:6], PIXELS):
        close(model.predict({"image": pixels})["y"], PIXELS[..., 2:6, 2:6], 0)


def test_one_colour_image_in_an_array_is_not_taken_for_grey_ones():
    model, _ = trained(fl.parsers.Image(6, scale=0.01), (3, 6, 6))
    np.save("one.npy", PIXELS[0])
    command("predict", "run", "one.npy", "--output", "out.npz")
    close(np.load("out.npz")["scores"], model.predict({"image": PIXELS[:1]})["scores"])
    np.save("rows.npy", PIXELS[0].transpose(1, 2, 0))
    assert "looks like (H, W, C)" in command("predict", "run", "rows.npy").stderr


POOL = layer("pool", "Pooling", "data", more="pooling_param { pool: AVE global_pooling: true }")


@pytest.mark.parametrize(
    "ending",
    [
        [layer("prob", "Softmax", "pool")],
        [layer("softmax", "Softmax", "pool", "prob")],
        [layer("s", "Softmax", "pool"), layer("prob", "Flatten", "s")],
        [layer("s", "Softmax", "pool"), layer("hush", "Silence", "s", "")],
        [layer("r", "Reshape", "pool", more="reshape_param { shape { dim: [1, -1] } }"), layer("p", "Softmax", "r")],
        [
            layer("r", "Reshape", "pool", more="reshape_param { shape { dim: [0, 1, -1] } }"),
            layer("p", "Softmax", "r", more="softmax_param { axis: -1 }"),
        ],
    ],
)
def test_the_class_is_named_however_the_scores_are_shaped(ending):
    for channel in (0, 2):
        cv2.imwrite(f"{channel}.png", np.tile(np.eye(3, dtype=np.uint8)[channel] * 3, (4, 4, 1)))
    done = command("predict", write("net.prototxt", given(1, 3, 4, 4), POOL, *ending), "0.png", "2.png")
    chance = np.exp(3) / (np.exp(3) + 2)
    assert done.stdout.splitlines() == [f"{channel}.png\t{channel}\t{chance:.3f}" for channel in (0, 2)]


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 2, 2), 1), ((2, 3), 0)])
def test_no_class_is_named_for_a_map_or_for_a_softmax_over_the_batch(shape, axis):
    np.save("x.npy", noise(*shape))
    net = write("net.prototxt", given(*shape), layer("p", "Softmax", "data", more=f"softmax_param {{ axis: {axis} }}"))
    assert [line.split("\t")[1] for line in command("predict", net, "x.npy").stdout.splitlines()] == ["p", "p"]


def test_eval_finds_a_softmax_whose_top_has_another_name():
    fl.data.write_lmdb(
        "lmdb", [{"image": image, "label": image.mean((1, 2)).argmax()} for image in PIXELS[:, :, :4, :4]]
    )
    net = write("net.prototxt", given(1, 3, 4, 4), POOL, layer("softmax", "Softmax", "pool", "prob"))
    assert evaluate(fl.interop.load(net, **CPU), fl.data.Lmdb("lmdb")).records == 6
