import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import NetError, SettingError

L = fl.layers
IMAGE, LABEL = fl.Input("image", (4, 8, 8)), fl.Input("label")


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (L.Convolution(0, 3), "filters must be a whole number from 1 up, but is 0"),
        (L.Convolution(4, 2.5), "kernel must be a whole number"),
        (L.Convolution(4, (1, 2, 3)), r"one number or \(height, width\)"),
        (L.Convolution(4, 9), r"leaves no output \(image gives \(1, 4, 8, 8\)\)"),
        (L.Convolution(6, 3, groups=4), "must divide"),
        (L.Convolution(1, 3, table=((0, 1, 1),)), "names a channel twice"),
        (L.Convolution(1, 3, table=((4,),)), "from 0 to 3"),
        (L.Convolution(2, 3, table=((0,),)), "a row for each"),
        (L.Convolution(2, 3, weight=False), "weight must be an fl.Parameter"),
        (L.Pooling("min", 2), "kind must be one of 'max', 'average'"),
        (L.Pooling("max", 2, pad=2), "too wide"),
        (L.Pooling("max", 9), "leaves no output"),
        (L.InnerProduct(3, axis=4), "no axis 4"),
        (L.Dropout(1), "under 1"),
        (L.Dropout("half"), "ratio must be a number, but is 'half'"),
        (L.ReLU("leaky"), "slope must be a number"),
        (L.LRN(4), "odd"),
        (L.Slice(3), "cannot cut 4 into 3 equal parts"),
        (L.Slice(points=(2, 2)), "must rise"),
        (L.Slice(2, axis=0), "batch_size"),
        (L.Reshape((0, 5, -1)), "cannot lay 256 values"),
        (L.Crop(9), "cannot cut 9x9"),
        (L.Pad(), "either sides or same"),
        (L.Add(), "takes 2 or more inputs, but got 1"),
        (L.ReLU(phases="train"), "must be a tuple"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_impossible_settings_fail_when_the_net_is_built_and_name_the_layer(layer, complaint):
    with pytest.raises(NetError, match=f"^culprit: .*{complaint}"):
        outputs = layer(IMAGE, name="culprit")
        fl.Net(*(outputs if isinstance(outputs, tuple) else [outputs]))


def test_inputs_that_do_not_fit_each_other_are_shown():
    pooled = L.Pooling("max", 2, name="pool")(IMAGE)
    with pytest.raises(NetError, match=r"sum: .*image gives \(1, 4, 8, 8\), pool gives \(1, 4, 4, 4\)"):
        fl.Net(L.Add(name="sum")(IMAGE, pooled))
    with pytest.raises(NetError, match=r"loss: expects scores and then labels \(1, 4, 4\)"):
        fl.Net(L.SoftmaxLoss(name="loss")(pooled, LABEL))


def test_names_are_unique():
    with pytest.raises(NetError, match="twice: each layer and input needs a name of its own"):
        fl.Net(L.ReLU(name="twice")(L.Sigmoid(name="twice")(IMAGE)))
    with pytest.raises(NetError, match="image: two inputs"):
        fl.Net(L.Add()(IMAGE, fl.Input("image", (1, 8, 8))))
    shared = L.Bias(name="shift")
    net = fl.Net(shared(shared(L.ReLU(name="relu1")(L.ReLU()(IMAGE)))))
    assert [node.name for node in net.nodes] == ["relu2", "relu1", "shift", "shift_2"]
    assert list(net.variables) == ["shift.bias"]


def test_tied_shapes_must_match():
    encoder = L.InnerProduct(5, name="encoder")
    with pytest.raises(NetError, match=r"decoder: needs a weight \(256, 5\), but encoder.weight is \(5, 256\); set tr"):
        fl.Net(L.InnerProduct(256, weight=encoder.weight, name="decoder")(encoder(IMAGE)))


def test_only_symbols_can_be_wired():
    with pytest.raises(NetError, match=r"ReLU: expects fl.Input"):
        L.ReLU()(np.zeros(3))
    with pytest.raises(NetError, match="outputs of layers"):
        fl.Net(L.ReLU())


def test_a_users_class_cannot_take_a_built_in_name():
    with pytest.raises(SettingError, match="built-in"):
        L.register(type("ReLU", (L.Elementwise,), {}))


def lenet():
    x = L.Pooling("max", 2)(L.Convolution(20, 5, name="conv1")(fl.Input("image", (1, 28, 28))))
    x = L.Convolution(50, 5, name="conv2")(x)
    return fl.Net(L.SoftmaxLoss()(L.InnerProduct(10, name="scores")(x), LABEL))


def test_output_sizes_for_another_input():
    assert lenet().shapes({"image": (3, 1, 40, 32)})["conv2"] == (3, 50, 14, 10)


def test_the_summary_counts_parameters_flops_and_memory():
    lines = lenet().summary(64).splitlines()
    flops = 2 * 64 * 50 * 64 * 500
    assert next(line for line in lines if line.startswith("conv2")).split()[2:] == ["64x50x8x8", "25,050", f"{flops:,}"]
    assert lines[-2].split()[1] == f"{520 + 25_050 + 32_010:,}"
    assert lines[-1].startswith("weights 0.2 MiB; a batch of 64")


@pytest.mark.parametrize(
    "layers",
    [
        [L.Convolution(2, (3, 2), stride=2, pad=1), L.Pooling("average", 3, 2), L.Convolution(1, 2, dilation=2)],
        [L.Pad(2), L.Pooling("average", 2), L.Upsample(2, "bilinear"), L.Crop(20, offset=(1, 3))],
        [L.Pooling("average", 4), L.Deconvolution(1, 3, stride=2, pad=1), L.LRN(3, region="within")],
    ],
)
def test_the_receptive_field_is_where_the_gradient_reaches(layers):
    x = fl.Input("image", (1, 32, 32))
    for layer in layers:
        x = layer(x)
    net = fl.Net(x)
    (name,) = net.outputs
    seed = np.zeros(net.shapes()[name])
    seed[0, 0, 3, 2] = 1
    gradient = fl.Model(net, device="cpu").dump({"image": np.ones((1, 1, 32, 32))}, {name: seed}).gradients["image"]
    rows, columns = np.nonzero(gradient[0, 0])
    assert net.receptive_field(name, 3, 2)["image"] == (
        rows.min(),
        columns.min(),
        np.ptp(rows) + 1,
        np.ptp(columns) + 1,
    )


def test_a_dense_layer_sees_the_whole_image():
    assert lenet().receptive_field("scores") == {"image": (0, 0, 28, 28)}
    assert lenet().receptive_field("conv2", 1, 0) == {"image": (2, 0, 14, 14)}


def test_a_net_with_no_loss_has_its_operations_counted():
    net = fl.Net(fl.layers.InnerProduct(3, bias=False)(fl.Input("x", (5,))))
    assert net.summary(batch_size=2).splitlines()[2].split()[-1] == str(2 * 2 * 5 * 3)
