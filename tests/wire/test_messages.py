import struct

import numpy as np
import pytest

from flowlayers.errors import DataError
from flowlayers.wire.binary import BlobProto, Datum, SingleLabelImageRecord, mean_bytes, read_mean


def test_a_datum_has_caffes_bytes():
    datum = Datum(channels=1, height=1, width=2, data=b"ab", label=3, encoded=False)
    assert datum.SerializeToString() == b"\x08\x01\x10\x01\x18\x02\x22\x02ab\x28\x03\x38\x00"


def test_packed_and_unpacked_floats_read_alike():
    one = struct.pack("<f", 1.5)
    assert Datum.FromString(b"\x35" + one).float_data == Datum.FromString(b"\x32\x04" + one).float_data == [1.5]


def test_mean_files_of_caffe_and_singa(tmp_path):
    mean = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    shaped = BlobProto(shape={"dim": [1, 3, 2, 2]}, double_data=mean.ravel().tolist())
    record = SingleLabelImageRecord(shape=mean.shape, data=mean.ravel().tolist())
    for data in (mean_bytes(mean), shaped.SerializeToString(), record.SerializeToString()):
        (tmp_path / "mean").write_bytes(data)
        assert np.array_equal(read_mean(tmp_path / "mean"), mean)
    (tmp_path / "mean").write_bytes(mean_bytes(mean)[:-3])
    with pytest.raises(DataError, match="mean: it is not a Caffe blob"):
        read_mean(tmp_path / "mean")


def test_a_mean_that_is_not_finite_is_refused(tmp_path):
    np.save(tmp_path / "mean.npy", np.full((1, 2, 2), np.nan))
    with pytest.raises(DataError, match="NaN"):
        read_mean(tmp_path / "mean.npy")
