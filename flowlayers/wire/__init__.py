"""Reads and writes other programs' formats: Caffe's and SINGA's protobuf files, and the signatures of images."""
