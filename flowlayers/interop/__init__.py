"""Caffe's and SINGA's jobs and models, HDF5 weights, and export to ONNX."""

from flowlayers.interop.formats import load, load_job, save
from flowlayers.interop.weight_files import read_weights

__all__ = ["load", "load_job", "read_weights", "save"]
