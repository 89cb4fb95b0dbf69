"""Caffe's LeNet.

    flowlayers train pipelines/lenet.py --data FOLDER --steps 2000

FOLDER holds the four MNIST-style IDX files, or a train and a test LMDB.
"""

import flowlayers as fl


def build(data: str, batch_size: int = 64, rate: float = 0.01) -> fl.Job:
    # Each `|` adds a stage. The stages run at the same time as each other and as the training.
    train, test = (
        source | fl.parsers.Image(scale=1 / 256) | fl.parsers.Label() | fl.Prefetch(depth=4)
        for source in fl.data.train_test(data, batch_size=batch_size, shuffle=True, last_batch="wrap")
    )

    def fast() -> fl.Parameter:
        return fl.Parameter(rate=2)  # Caffe's recipe moves biases twice as fast as weights.

    image, label = fl.Input("image", (1, 28, 28)), fl.Input("label")
    x = fl.layers.Convolution(20, kernel=5, bias=fast(), name="conv1")(image)
    x = fl.layers.Pooling("max", kernel=2, stride=2, name="pool1")(x)
    x = fl.layers.Convolution(50, kernel=5, bias=fast(), name="conv2")(x)
    x = fl.layers.Pooling("max", kernel=2, stride=2, name="pool2")(x)
    x = fl.layers.InnerProduct(500, bias=fast(), name="ip1")(x)
    x = fl.layers.ReLU(name="relu1")(x)
    scores = fl.layers.InnerProduct(10, bias=fast(), name="scores")(x)
    net = fl.Net(fl.layers.SoftmaxLoss(name="loss")(scores, label))

    optimizer = fl.optim.SGD(rate, momentum=0.9, weight_decay=5e-4, schedule=fl.optim.Inverse(1e-4, power=0.75))
    return fl.Job(net, train=train, test=test, optimizer=optimizer, steps=10_000, test_every=500)
