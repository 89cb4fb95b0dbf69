"""Caffe's nets, solvers and models."""
