import itertools
import xml.etree.ElementTree as tree
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.report.layout import lay_out
from flowlayers.report.markup import tag
from flowlayers.report.net_diagram import boxes_of, graph
from flowlayers.tools.finetune import resnet18


@st.composite
def graphs(draw):
    names = list(map(str, range(draw(st.integers(1, 25)))))
    return {
        name: draw(st.lists(st.sampled_from(names[:k]), max_size=3, unique=True)) if k else []
        for k, name in enumerate(names)
    }


@given(graphs())
def test_links_run_down_to_their_boxes_and_nothing_overlaps(sources):
    layout = lay_out(sources, 100)
    assert all(lower[1] == upper[1] + 1 for upper, lower in layout.links)
    arrows = {(upper[0], lower[0]) for upper, lower in layout.links if upper[0] != lower[0]}
    assert arrows == {(source, name) for name in sources for source in sources[name]}
    half = {spot: 50 * (layout.rows[spot[0]] == spot[1]) for spot in layout.centres}
    for a, b in itertools.combinations(layout.centres, 2):
        assert a[1] != b[1] or abs(layout.centres[a] - layout.centres[b]) > half[a] + half[b]


def test_resnet_keeps_every_layer_and_shortcut_and_a_straight_main_line():
    net = fl.Net(resnet18(fl.Input("image", (3, 32, 32))))
    boxes = boxes_of(net)
    assert sorted(layer for box in boxes.values() for layer in box.layers) == sorted(
        ["image", *(n.name for n in net.nodes)]
    )
    assert list(boxes["conv1"].layers.values()) == ["Convolution", "BatchNorm", "ReLU"]
    assert boxes["add3"].sources == ("layer2.0.conv2", "layer2.0.downsample.0")
    layout = lay_out({name: box.sources for name, box in boxes.items()}, 100)
    main = [layout.centres[spot] for spot in layout.rows.items() if "downsample" not in spot[0]]
    assert max(main) - min(main) < 5

    drawn = tree.fromstring(tag("div", graph(SimpleNamespace(model=SimpleNamespace(net=net)))))
    assert len(drawn.findall(".//svg")) == 3
    assert len(drawn.findall(".//path[@class='arrow']")) == sum(len(box.sources) for box in boxes.values())


def test_a_value_that_two_layers_read_keeps_its_own_box():
    x = fl.layers.InnerProduct(2, name="dense")(fl.Input("x", (2,)))
    boxes = boxes_of(fl.Net(fl.layers.Add(name="sum")(fl.layers.ReLU(name="relu")(x), x)))
    assert boxes["sum"].sources == ("relu", "dense")
