from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.errors import SettingError
from flowlayers.stream.order import Order
from flowlayers.stream.settings import Settings
from tests.stream.sources import Numbers, gather

quick = hypothesis_settings(max_examples=100, deadline=None, derandomize=True)
orders = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 9),
        "shuffle": st.sampled_from([False, True, "block"]),
        "seed": st.integers(0, 2**64),
        "block_size": st.integers(1, 7),
        "block_window": st.integers(1, 4),
        "random_skip": st.integers(0, 50),
    }
)


def epoch(count, number=0, **settings):
    order = Order(count, Settings(**settings))
    return [order.records(number, order.places(step)).tolist() for step in range(order.steps)]


def flat(batches):
    return [record for batch in batches for record in batch]


@quick
@given(st.integers(1, 200), st.integers(0, 99), orders)
def test_an_epoch_holds_every_record_once(count, number, settings):
    assert sorted(flat(epoch(count, number, **settings))) == list(range(count))


@quick
@given(st.integers(9, 60), orders, st.integers(1, 11), st.sampled_from(["keep", "drop", "wrap"]))
def test_ranks_slice_one_global_batch_in_equal_steps(count, settings, world, last):
    shares = [epoch(count, 1, rank=rank, world_size=world, last_batch=last, **settings) for rank in range(world)]
    for batch, *parts in zip(epoch(count, 1, last_batch=last, **settings), *shares, strict=True):
        assert flat(parts) == batch
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


@quick
@given(st.integers(1, 40), st.integers(1, 60), orders)
def test_epochs_of_an_exact_size_use_all_records_equally(count, size, settings):
    seen = Counter(flat(flat(epoch(count, number, epoch_size=size, **settings) for number in range(count))))
    assert seen == dict.fromkeys(range(count), size)


def test_the_last_batch_is_kept_dropped_or_wrapped():
    assert epoch(5, batch_size=2) == [[0, 1], [2, 3], [4]]
    assert epoch(5, batch_size=2, last_batch="drop") == [[0, 1], [2, 3]]
    wrapped = flat(flat(epoch(5, number, batch_size=2, last_batch="wrap") for number in range(3)))
    assert wrapped == [place % 5 for place in range(18)]
    shuffled = flat(epoch(5, 3, batch_size=4, last_batch="wrap", shuffle=True))
    assert (len(shuffled), set(shuffled)) == (8, set(range(5)))
    with pytest.raises(SettingError, match="leaves nothing"):
        epoch(3, batch_size=4, last_batch="drop")


def test_random_skip_starts_at_a_seeded_record():
    assert {epoch(50, random_skip=5, seed=seed)[0][0] for seed in range(60)} == set(range(5))


def test_the_shuffle_is_uniform_and_global():
    order = Order(4, Settings(shuffle=True))
    counts = Counter(tuple(order.records(number, np.arange(4))) for number in range(4800))
    assert len(counts) == 24
    assert 150 < min(counts.values()) <= max(counts.values()) < 250
    first = Order(10**9, Settings(shuffle=True)).records(0, np.arange(5000))
    assert np.histogram(first, 10, (0, 10**9))[0].min() > 420
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.05


def test_a_block_shuffle_stays_within_a_few_blocks_at_a_time():
    windows = epoch(10_000, batch_size=400, shuffle="block", block_size=100, block_window=4)
    assert max(len({record // 100 for record in window}) for window in windows) <= 8
    assert np.mean(np.diff(windows[0]) == 1) < 0.05
    assert windows != epoch(10_000, 1, batch_size=400, shuffle="block", block_size=100, block_window=4)


def test_the_order_of_saved_positions_never_changes():
    assert flat(epoch(10, 2, shuffle=True, seed=7)) == [3, 1, 8, 5, 2, 7, 9, 4, 6, 0]


def test_balanced_classes_come_equally_and_deal_out_all_their_records():
    labels = np.repeat([0, 1, 5], [3, 12, 45])
    source = fl.data.Arrays({"label": labels, "n": np.arange(60)}, batch_size=7, balanced=True)
    assert Counter(gather(source, "label").tolist()) == {0: 20, 1: 20, 5: 20}
    seen = Counter(flat(gather(source, "n", number).tolist() for number in range(9)))
    assert {seen[n] for n in range(15, 60)} == {4}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 2.5}, "but is 2.5"),
        ({"shuffle": "yes"}, "shuffle must be one of"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"shufle": True}, "did you mean 'shuffle'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(SettingError, match=message):
        Numbers(3, **settings)
