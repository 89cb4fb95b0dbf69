"""Positions and bad records: what must not depend on workers, ranks or interruptions."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from tests.stream.sources import Numbers, digits, gather


def augmented(**options):
    def noise(record, random):
        if record["label"] == 10:
            raise DataError("is corrupt")
        return record | {"noise": random.random()}

    source = digits(23, classes=11, max_bad_records=2, **options)
    return source | fl.parsers.Image(6, crop="padded", mirror=True, cutout=2) | fl.parsers.Map(noise, seeded=True)


def joined(batches):
    return [np.concatenate([batch[name] for batch in batches]).tobytes() for name in ("image", "noise", "label")]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        {
            "batch_size": st.integers(2, 9),
            "shuffle": st.booleans(),
            "balanced": st.booleans(),
            "last_batch": st.sampled_from(["keep", "drop", "wrap"]),
            "seed": st.integers(0, 99),
        }
    ),
    st.integers(0, 12),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_resuming_gives_the_same_bits_at_any_worker_count_and_world_size(options, cut, workers, world):
    whole = list(augmented(**options).run(epochs=3, workers=1))
    with augmented(**options).run(epochs=3, workers=2) as batches:
        before = list(itertools.islice(batches, cut))
        saved = json.loads(json.dumps(batches.position))
    ranks = [augmented(rank=r, world_size=world, **options).run(3, workers=workers, start=saved) for r in range(world)]
    after = []
    for shares in zip(*ranks, strict=True):
        assert all(rank.position == ranks[0].position for rank in ranks)
        after += shares
    assert joined(before + after) == joined(whole)


def test_resuming_reads_no_skipped_record():
    with (Numbers(100, batch_size=10) | fl.Prefetch()).run() as batches:
        list(itertools.islice(batches, 7))
    source = Numbers(100, batch_size=10)
    assert len(list((source | fl.Prefetch()).run(start=batches.position))) == 3
    assert source.reads == list(range(70, 100))


def test_a_position_from_another_stream_is_refused():
    def stream(count=20, shape=(3, 8, 6), size=4, **options):
        return digits(count, shape, **{"batch_size": 4} | options) | fl.parsers.Image(size)

    with stream().run() as batches:
        saved = batches.position
    for other, message in (
        (stream(21), "20 records where this has 21"),
        (stream(shape=(3, 6, 8)), "other keys or contents"),
        (stream(seed=1), "seed=0, but this one has seed=1"),
        (stream(batch_size=5), "batch_size=4"),
        (stream(size=5), "other parsers"),
    ):
        with pytest.raises(SettingError, match=message):
            other.run(start=saved)
    for damaged, message in (
        (saved | {"version": 2}, "version 2"),
        (saved | {"step": 99}, "damaged"),
        (3, "takes the"),
    ):
        with pytest.raises(SettingError, match=message):
            stream().run(start=damaged)


def test_an_empty_share_keeps_its_shapes():
    last = list((digits(5, batch_size=4, rank=1, world_size=2) | fl.parsers.Image()).epoch(0))[-1]
    assert (last.step, last["image"].shape, last["label"].shape) == (1, (0, 3, 8, 6), (0,))


def test_a_bad_record_is_an_error_that_names_it():
    with pytest.raises(DataError, match=r"Numbers, record 5: is corrupt.*max_bad_records"):
        gather(Numbers(9, bad=[5], batch_size=2), "n")
    with pytest.raises(DataError, match=r"is corrupt.*max_bad_records=2"):
        gather(Numbers(9, bad=[1, 5, 7], max_bad_records=2), "n")


def test_training_refills_and_counts_each_bad_record_once(caplog):
    stream = Numbers(12, bad=[3, 4], batch_size=4, shuffle=True, max_bad_records=2) | fl.Prefetch()
    with stream.run(epochs=5) as batches:
        for batch in batches:
            assert batch["n"].tolist() == batch.records.tolist()
            assert len(batch.records) == 4 and not {3, 4} & set(batch.records)
    assert sorted(batches.bad_records) == ["Numbers, record 3: is corrupt", "Numbers, record 4: is corrupt"]
    assert len(caplog.records) == 2


def test_evaluation_masks_so_that_no_record_counts_twice():
    source = Numbers(7, bad=[2, 3, 6], batch_size=2, max_bad_records=3)
    assert [batch["n"].tolist() for batch in (source | fl.Prefetch()).epoch(0)] == [[0, 1], [4, 5]]
    shuffled = (source.with_settings(shuffle=True) | fl.parsers.Array("n")).for_evaluation()
    assert sorted(gather(shuffled, "n")) == [0, 1, 4, 5]


def test_data_with_no_good_record_ends_in_an_error():
    with pytest.raises(DataError, match="no good record"):
        gather(Numbers(3, bad=range(3), shuffle=True, max_bad_records=100), "n")
