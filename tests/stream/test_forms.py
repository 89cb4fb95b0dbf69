"""A field has one form in every batch, and images may differ in size until a later parser resizes them."""

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DataError
from flowlayers.parsers import Array, Image, Map
from tests.stream.sources import Numbers, encoded, gather, scene


def boxes(*counts, **settings):
    """A source that cannot be sampled, since a function makes its field."""
    return Numbers(len(counts), **settings) | Map(lambda n: np.ones((counts[n], 4), np.float32), field="n", to="boxes")


def columns(stream, field, **options):
    return [batch[field] for batch in (stream | fl.Prefetch()).epoch(0, **options)]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_field_that_starts_ragged_stays_so(workers):
    found = columns(boxes(1, 3, 2, 2, 5, batch_size=2), "boxes", workers=workers)
    assert [(each.dtype, each.shape) for each in found] == [(object, (2,)), (object, (2,)), (object, (1,))]
    assert [len(each) for column in found for each in column] == [1, 3, 2, 2, 5]


def test_a_field_that_turns_ragged_is_refused_when_it_is_read_and_the_fix_works():
    stream = boxes(2, 2, 1, 3, batch_size=2)
    first, second = stream.epoch(0)
    assert first["boxes"].shape == (2, 2, 4) and "boxes" in second and "boxes: object" in repr(second)
    with pytest.raises(DataError, match=r"'boxes' has been one array of float32.*record 2.*dtype=object"):
        second["boxes"]
    found = columns(stream | Array("boxes", dtype=object), "boxes")
    assert [[each.shape for each in column] for column in found] == [[(2, 4), (2, 4)], [(1, 4), (3, 4)]]
    assert {column.dtype for column in found} == {np.dtype(object)}


def test_numbers_keep_their_type_unless_that_would_change_them():
    def stream(*values):
        return Numbers(len(values)) | Map(lambda n: values[n], field="n")

    assert [(each.dtype, each.item()) for each in columns(stream(0.5, 2), "n")] == [(float, 0.5), (float, 2)]
    with pytest.raises(DataError, match=r"one array of int64.*float64 values that do not fit"):
        columns(stream(2, 0.5), "n")


def test_a_local_source_is_sampled_so_that_the_first_batch_has_the_right_form(tmp_path):
    records = [{"boxes": np.ones((count, 4)), "json": value} for count, value in ((2, 1), (2, 1), (1, 0.5), (3, 1))]
    fl.data.write_tar(tmp_path / "a.tar", records)
    source = fl.data.Tar(tmp_path / "a.tar", batch_size=2)
    assert [each.dtype for each in columns(source, "boxes")] == [object, object]
    assert [each.dtype for each in columns(source, "json")] == [float, float]
    singly = columns(source.with_settings(batch_size=1), "boxes")
    assert [each.shape for each in singly] == [(1, 2, 4), (1, 2, 4), (1, 1, 4), (1, 3, 4)]


def photos(*heights, **settings):
    files = [encoded(scene(height, 12, seed), "PNG") if height else b"damaged" for seed, height in enumerate(heights)]
    masks = [np.full((height or 1, 12), height) for height in heights]
    return fl.data.Records([{"image": file, "mask": mask} for file, mask in zip(files, masks, strict=True)], **settings)


def shrunk(image):
    return cv2.resize(image.transpose(1, 2, 0), (5, 5)).transpose(2, 0, 1)


def test_images_of_several_sizes_reach_a_map_that_resizes_them():
    first = Image(mirror=True, mean=3, cutout=2, masks="mask")
    both = Map(lambda record: {"image": shrunk(record["image"]), "mask": record["mask"][:2]})
    together, singly = (photos(8, 9, 8, 20, batch_size=size) | first | both for size in (4, 1))
    assert gather(together, "image").shape == (4, 3, 5, 5)
    assert np.array_equal(gather(together, "image"), gather(singly, "image"))
    assert gather(together, "mask")[:, 0, 0].tolist() == [8, 9, 8, 20]
    assert gather(photos(8, 9, batch_size=2) | Image() | Image(6), "image").shape == (2, 3, 6, 6)


@pytest.mark.parametrize("heights", [(8, 0, 9, 10), (8, 0, 9, 9)])
def test_a_bad_record_among_them_is_replaced(heights):
    source = photos(*heights, batch_size=2, shuffle=True, max_bad_records=1)
    for batch in (source | Image() | Map(shrunk, field="image")).epoch(0):
        assert np.array_equal(batch["image"], [shrunk(Image().apply(source[i]["image"])) for i in batch.records])


def test_sizes_that_no_map_evens_out_are_still_bad_records():
    halved = Map(lambda image: image / 2, field="image")
    with pytest.raises(DataError, match=r"record 1: its 'image' has shape \(3, 9, 12\).*give Image a size="):
        gather(photos(8, 9, 8, batch_size=3) | Image() | halved, "image")
    source = photos(8, 9, 8, 8, 8, 8, batch_size=6, max_bad_records=1)
    assert gather(source | Image() | halved, "image").shape == (5, 3, 8, 12)


def test_a_list_of_records_is_sampled_too():
    source = fl.data.Records([{"boxes": np.ones((count, 4))} for count in (2, 2, 1, 3)], batch_size=2)
    assert [each.dtype for each in columns(source, "boxes")] == [object, object]


def test_a_field_that_nobody_reads_ends_no_run():
    """One record of many lacks it, which the sample misses."""
    records = [{"n": n} if n == 18 else {"n": n, "rare": 1} for n in range(1000)]
    for start in range(2):
        assert gather(fl.data.Records(records[start:], batch_size=17), "n").tolist() == list(range(start, 1000))


def test_a_field_that_a_whole_batch_lacks_is_an_error_that_names_the_record():
    first, second = (fl.data.Records([{"n": 0, "extra": 5}, {"n": 1}], batch_size=1) | Array("n")).epoch(0)
    assert first["extra"] == [5] and second.get("extra") is None and "extra" not in second
    with pytest.raises(DataError, match=r"^the batch that starts with .*record 1 has no field 'extra'") as raised:
        second["extra"]
    assert isinstance(raised.value, KeyError)
