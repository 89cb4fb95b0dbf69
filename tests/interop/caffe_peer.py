"""Runs Caffe itself for the tests, in its own Python, which may be as old as 3.6. Prints its result as JSON."""

import json
import sys

import caffe
import numpy as np


def train(solver_path, steps):
    """Writes initial.caffemodel and final.caffemodel, and gives the total loss of each step's last batch."""
    solver = caffe.get_solver(solver_path)
    solver.net.save("initial.caffemodel")
    return follow(solver, steps)


def resume(solver_path, steps, state):
    """Writes a snapshot after so many steps. A new solver restores its `state`, and takes as many again."""
    first = caffe.get_solver(solver_path)
    first.step(int(steps))
    first.snapshot()
    del first
    solver = caffe.get_solver(solver_path)
    solver.restore(state)
    return follow(solver, steps)


def follow(solver, steps):
    net, losses = solver.net, []
    for _ in range(int(steps)):
        solver.step(1)
        weights = net.blob_loss_weights
        losses.append(sum(float(net.blobs[name].data.sum()) * weights[name] for name in weights if weights[name]))
    net.save("final.caffemodel")
    return losses


def predict(prototxt, weights, inputs):
    """Every blob, for the arrays of a .npz file."""
    net = caffe.Net(prototxt, caffe.TEST, weights=weights)
    for name, values in np.load(inputs).items():
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    net.forward()
    return {name: blob.data.tolist() for name, blob in net.blobs.items()}


if __name__ == "__main__":
    print(json.dumps({"train": train, "resume": resume, "predict": predict}[sys.argv[1]](*sys.argv[2:])))
