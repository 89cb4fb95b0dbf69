"""Caffe's and SINGA's jobs and models, HDF5 weights, and export to ONNX."""

from flowlayers.interop.reading import load, load_job
from flowlayers.interop.saving import save
from flowlayers.interop.weight_files import read_weights

__all__ = ["load", "load_job", "read_weights", "save"]
