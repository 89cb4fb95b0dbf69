"""A deep autoencoder: RBMs are trained one on another, unrolled with tied weights, and fine-tuned.

    flowlayers train pipelines/autoencoder.py --data FOLDER

The loss is the squared error per image, with pixels from 0 to 1. PCA's, for the same code size, is printed first.
"""

import numpy as np

import flowlayers as fl


def build(data: str, code: int = 30, pretraining: int = 3, epochs: int = 12) -> fl.Job:
    train, test = (
        source | fl.parsers.Image(scale=1 / 255) | fl.Prefetch()
        for source in fl.data.train_test(data, batch_size=100, shuffle=True)
    )
    print(f"PCA with {code} components: test loss {pca_loss(train, test, code):.2f}")

    image = x = fl.Input("image", (1, 28, 28))
    stack = [fl.layers.RBM(500, name="rbm1"), fl.layers.RBM(250, name="rbm2"), fl.layers.RBM(code, True, name="code")]
    weights: dict[str, np.ndarray] = {}
    for rbm in stack:
        # Contrastive divergence trains only the top RBM. Those under it keep the weights that they are given.
        x = rbm(x)
        job = fl.Job(
            fl.Net(x),
            train=train,
            algorithm=fl.optim.ContrastiveDivergence(),
            optimizer=fl.optim.SGD(0.001 if rbm.gaussian else 0.05, momentum=0.8, weight_decay=2e-4),
            epochs=pretraining,
            log_every=train.steps_per_epoch,
            weights=weights or None,
            partial=True,
        )
        weights = dict(job.run().parameters)

    # The decoder is given the encoder's own Parameter objects, which ties them.
    code_values = x
    for rbm, visible in zip(stack[::-1], (250, 500, 784), strict=True):
        x = fl.layers.InnerProduct(visible, transposed=True, weight=rbm.weight, bias=rbm.visible_bias)(x)
        x = fl.layers.Sigmoid()(x)
    reconstruction = fl.layers.Reshape((0, 1, 28, 28), name="reconstruction")(x)
    net = fl.Net(fl.layers.EuclideanLoss(scale=2)(reconstruction, image), code_values)
    optimizer = fl.optim.Adam(2e-3, schedule=fl.optim.Cosine())
    return fl.Job(net, train=train, test=test, optimizer=optimizer, epochs=epochs, log_every=600, weights=weights)


def pca_loss(train: fl.Stream, test: fl.Stream, components: int) -> float:
    known, unseen = (np.concatenate([b["image"].reshape(-1, 784) for b in each.epoch(0)]) for each in (train, test))
    basis = np.linalg.eigh(np.cov(known, rowvar=False)).eigenvectors[:, -components:]
    centred = unseen - known.mean(axis=0, dtype=np.float64)
    return float(np.square(centred - centred @ basis @ basis.T).sum(axis=1).mean())
