"""Mean images: Caffe's .binaryproto, SINGA's bare image record, or NumPy's .npy."""

import io
import math
import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import DataError
from flowlayers.wire import caffe, singa


def read_mean(path: str | os.PathLike[str]) -> np.ndarray:
    """The float32 (C, H, W) mean in a file."""
    try:
        return _parse(Path(path).read_bytes())
    except (OSError, ValueError, MemoryError) as error:
        raise DataError(f"cannot read the mean file {path}: {getattr(error, 'strerror', error)}") from error


def _parse(data: bytes) -> np.ndarray:
    if data.startswith(b"\x93NUMPY"):
        mean = np.load(io.BytesIO(data))
        values, shape = mean.ravel(), mean.shape
    else:
        try:
            blob = caffe.BlobProto.FromString(data)
            values = blob.double_data or blob.data
            shape = caffe.shape_of(blob)
            if not values:
                image = singa.SingleLabelImageRecord.FromString(data)
                values, shape = image.data, tuple(image.shape)
        except DecodeError:
            raise ValueError("it is not a Caffe blob, a SINGA image record or a .npy file") from None
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[-3:]) != len(values):
        raise ValueError(f"it holds {len(values)} values of shape {shape}, not one image")
    mean = np.array(values, np.float32).reshape(-1, *shape[-2:])
    if not np.isfinite(mean).all():
        raise ValueError("it holds NaN or infinity")
    return mean


def mean_bytes(mean: np.ndarray) -> bytes:
    """A (C, H, W) mean as Caffe's .binaryproto."""
    channels, height, width = mean.shape
    blob = caffe.BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist())
    return bytes(blob.SerializeToString())
