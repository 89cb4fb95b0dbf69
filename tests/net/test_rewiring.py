import collections

import pytest

import flowlayers as fl
from flowlayers.compiler.kernels import HostCall, Product
from flowlayers.distributed.in_process import in_one_process
from flowlayers.distributed.rank_plan import rewired
from flowlayers.errors import NetError
from flowlayers.model.rank_model import ModelPart
from flowlayers.net.plan import Request

L = fl.layers


def edge(source, destination):
    """The layers that are inserted between two, for 3 ranks, 7 records and 11 features."""
    x = L.InnerProduct(11, name="a", partition_dim=source)(fl.Input("x", (4,)))
    rewiring, _ = rewired(fl.Net(L.SumLoss()(destination(x))), 7, 3)
    return [part for part in rewiring.parts if part.carries == "a"], rewiring.shapes


@pytest.mark.parametrize(
    ("source", "destination", "inserted"),
    [
        (None, L.Tanh(partition_dim=0), {"Slice 0": 1, "bridges": 2}),
        (None, L.Tanh(partition_dim=1), {"Slice 1": 1, "bridges": 2}),
        (None, L.InnerProduct(6, partition_dim=1), {"Split": 1, "bridges": 2}),
        (0, L.Tanh(partition_dim=None), {"Concat 0": 1, "bridges": 2}),
        (1, L.Tanh(partition_dim=None), {"Concat 1": 1, "bridges": 2}),
        (0, L.InnerProduct(6, partition_dim=1), {"Split": 3, "Concat 0": 3, "bridges": 6}),
        (1, L.InnerProduct(6, partition_dim=1), {"Split": 3, "Concat 1": 3, "bridges": 6}),
        (0, L.Tanh(partition_dim=1), {"Slice 1": 3, "Concat 0": 3, "bridges": 6}),
        (1, L.Tanh(partition_dim=0), {"Slice 0": 3, "Concat 1": 3, "bridges": 6}),
        (0, L.Tanh(partition_dim=0), {}),
        (1, L.Tanh(partition_dim=1), {}),
        (None, L.Tanh(partition_dim=None), {}),
        (None, L.Tanh(partition_dim=None, on_rank=5), {"bridges": 1}),
        (0, lambda x: L.Add()(x, L.Tanh()(x)), {"Split": 3}),
    ],
)
def test_each_edge_gets_the_layers_of_singas_table(source, destination, inserted):
    kinds = (f"{type(p.layer).__name__} {getattr(p.layer, 'axis', '')}".strip() for p in edge(source, destination)[0])
    counts = collections.Counter(kinds)
    assert counts.pop("BridgeSrc", 0) == counts.pop("BridgeDst", 0) == inserted.get("bridges", 0)
    assert counts == {kind: count for kind, count in inserted.items() if kind != "bridges"}


def test_the_last_part_takes_the_remainder():
    (cut, *_), shapes = edge(None, L.Tanh(partition_dim=1))
    assert [shapes[name] for name in cut.outputs] == [(7, 3), (7, 3), (7, 5)]


def test_the_summary_shows_the_rewired_net_and_its_traffic():
    x = L.InnerProduct(5, name="wide", partition_dim=1)(L.InnerProduct(2, name="first")(fl.Input("x", (3,))))
    lines = fl.Net(L.SumLoss(partition_dim=1, name="sum")(x)).summary(4, ranks=2).splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines[:-2]}
    assert rows["wide@01"] == ["InnerProduct", "1", "4x3", "9", "first/concat@01"]
    assert rows["first/from00@01"] == ["BridgeDst", "1", "2x2"]
    assert f"{4 * 8} bytes of gradients are summed in 1 bucket, and {4 * (8 + 10)} bytes of values" in lines[-2]
    assert lines[-1] == "sum cannot be split by its features, so its batch is split"


def test_buckets_leave_while_the_backward_pass_goes_on():
    x = fl.Input("x", (200,))
    for _ in range(3):
        x = L.InnerProduct(200)(x)
    net = fl.Net(L.SumLoss()(x))

    def order(ranks):
        request = Request("train", (("x", (4, 200)),), reverse="backward", shares=((2, 2),))
        plan = ModelPart(net, ranks, device="cpu")._runner._new_plan(request)
        start = plan.allocation.program.pauses[0]
        steps = [step for number, step in plan.allocation.operations.items() if number >= start]
        names = [step.call.func.__name__ if isinstance(step, HostCall) else type(step) for step in steps]
        return "".join({"start": "S", "finish": "F", Product: "p"}.get(name, "") for name in names)

    assert in_one_process(2, order) == ["ppSppSpS" + "FFF" + "SF"] * 2  # The fourth sum is that of the metrics.


@pytest.mark.parametrize("settings", [{"partition_dim": 2}, {"partition_dim": -1}, {"on_rank": -1}])
def test_a_place_that_makes_no_sense_is_refused(settings):
    with pytest.raises(NetError, match=f"odd: {next(iter(settings))} must be"):
        fl.Net(L.Tanh(name="odd", **settings)(fl.Input("x", (2,))))
