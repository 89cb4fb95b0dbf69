"""The streams of a job agree on labels by class name."""

import dataclasses

import flowlayers as fl
from tests.stream.sources import gather


def test_evaluated_streams_take_the_labels_of_the_training_set():
    def stream(*classes):
        return fl.data.Arrays({"label": range(len(classes))}, classes=classes) | fl.parsers.Label()

    net = fl.Net(fl.layers.SoftmaxLoss()(fl.Input("x", (3,)), fl.Input("label")))
    streams = {"test": stream("b", "c"), "evaluations": {"more": stream("c", "a")}}
    job = fl.Job(net, train=stream("a", "b", "c"), optimizer=fl.optim.SGD(0.1), steps=1, **streams)
    for each in (job, dataclasses.replace(job, steps=2)):
        assert gather(each.test.for_evaluation(), "label").tolist() == [1, 2]
        assert gather(each.evaluations["more"], "label").tolist() == [2, 0]
