"""LeNet-5 as EBLearn trains it: a connection table, scaled tanh, and a rate for each weight from its curvature.

flowlayers train pipelines/lenet5.py --data FOLDER
"""

import flowlayers as fl

# The maps of the first layer that each of C3's 16 filters reads.
C3 = "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"


def build(data: str, epochs: int = 6) -> fl.Job:
    train, test = (
        source | fl.parsers.Image(mean=73, std=90) | fl.parsers.Label() | fl.Prefetch()
        for source in fl.data.train_test(data, batch_size=32, shuffle=True)
    )
    squash = fl.layers.Tanh(outer=1.7159, inner=2 / 3)
    table = tuple(tuple(map(int, row)) for row in C3.split())

    x = fl.Input("image", (1, 28, 28))
    for convolution in (
        fl.layers.Convolution(6, kernel=5, pad=2, name="c1"),
        fl.layers.Convolution(16, kernel=5, table=table, name="c3"),
    ):
        # Subsampling is an average with a learned gain and bias for each map.
        x = fl.layers.Pooling("average", kernel=2)(squash(convolution(x)))
        x = squash(fl.layers.Scale(bias=True)(x))
    x = squash(fl.layers.Convolution(120, kernel=5, name="c5")(x))
    x = squash(fl.layers.InnerProduct(84, name="f6")(x))
    net = fl.Net(fl.layers.SoftmaxLoss()(fl.layers.InnerProduct(10, name="scores")(x), fl.Input("label")))

    optimizer = fl.optim.LevenbergMarquardt(0.004, mu=0.02, every=125, samples=100, schedule=fl.optim.Cosine())
    return fl.Job(net, train=train, test=test, optimizer=optimizer, epochs=epochs, log_every=1000)
