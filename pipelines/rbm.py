"""A restricted Boltzmann machine, trained by contrastive divergence.

    flowlayers train pipelines/rbm.py --data FOLDER

The loss is the squared error per image of its reconstruction, with pixels from 0 to 1.
"""

import flowlayers as fl


def build(data: str, units: int = 500, epochs: int = 10, k: int = 1, persistent: bool = False) -> fl.Job:
    train, test = (
        source | fl.parsers.Image(scale=1 / 255) | fl.Prefetch()
        for source in fl.data.train_test(data, batch_size=100, shuffle=True)
    )
    return fl.Job(
        fl.Net(fl.layers.RBM(units, name="rbm")(fl.Input("image", (1, 28, 28)))),
        train=train,
        test=test,
        algorithm=fl.optim.ContrastiveDivergence(k, persistent),
        optimizer=fl.optim.SGD(0.05, momentum=0.8, weight_decay=2e-4, schedule=fl.optim.Cosine()),
        epochs=epochs,
        log_every=train.steps_per_epoch,
    )
