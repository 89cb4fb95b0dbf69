import copy
import itertools
import json
import pickle
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.errors import SettingError
from tests.stream.sources import digits, photo_folder

torch = pytest.importorskip("torch")


def test_pytorch_takes_a_batch_without_copying_and_keeps_it_valid():
    source = digits(400, (3, 32, 32), batch_size=8)
    batches = (source | fl.parsers.Image()).epoch(0)
    array = next(batches)["image"]
    address, tensor = array.ctypes.data, torch.from_numpy(array).contiguous(memory_format=torch.channels_last)
    del array
    assert sum(1 for _ in batches) == 49
    assert (tensor.data_ptr(), tensor[0].tolist()) == (address, source[0]["image"].tolist())


def test_the_example_runs(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "pipelines/feed_pytorch.py"))
    example["main"](str(photo_folder(tmp_path, 10)), 2)
    assert "validation accuracy" in capsys.readouterr().out


def numbers(count=10, **settings):
    return fl.Stream(fl.data.Arrays({"n": np.arange(count)}, **{"batch_size": 4, "shuffle": True} | settings))


def taken(batches):
    return [batch["n"].tolist() for batch in batches]


def launch(monkeypatch, rank, ranks):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(ranks))


def test_the_datasets_tensors_are_the_batchs_own_memory():
    addresses = []
    note = fl.parsers.Map(lambda images: addresses.append(images.ctypes.data) or images, field="image", per="batch")
    stream = digits(200, (3, 32, 32), batch_size=8) | fl.parsers.Image() | fl.parsers.Label() | note
    dataset = stream.torch(workers=1)
    assert isinstance(dataset, torch.utils.data.IterableDataset)
    batches = list(dataset)
    assert ([batch["image"].data_ptr() for batch in batches], len(dataset)) == (addresses, 25)
    for batch, expected in zip(batches, stream.epoch(0), strict=True):
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        np.testing.assert_equal({name: tensor.numpy() for name, tensor in batch.items()}, dict(expected))


@pytest.mark.filterwarnings("error")
def test_what_is_no_tensor_comes_as_a_list():
    frozen = np.frombuffer(np.arange(4, dtype=">i4").tobytes(), ">i4")
    records = [{"name": "a", "boxes": frozen[:n][::-1], "late": n if n < 3 else None} for n in (1, 2, 0, 3)]
    stream = fl.data.Records(records, batch_size=2) | fl.parsers.Map(lambda record: {"late": None} | record)
    first, second = stream.torch()
    assert (first["name"], [each.tolist() for each in first["boxes"]]) == (["a", "a"], [[0], [1, 0]])
    assert (first["late"].tolist(), second["late"]) == ([1, 2], [0, None])


def test_each_pass_is_the_next_epoch_unless_one_is_set():
    stream = numbers()
    dataset, epochs = stream.torch(), [taken(stream.epoch(number)) for number in range(8)]
    next(iter(dataset))
    assert [taken(dataset), taken(itertools.islice(dataset, len(dataset))), taken(dataset)] == epochs[:3]
    for number in (7, 7, 0):
        dataset.set_epoch(number)
        assert (dataset.state_dict()["epoch"], taken(dataset)) == (number, epochs[number])


def test_leaving_the_loop_ends_the_threads():
    dataset = numbers(1000).torch()
    for _ in dataset:
        break
    assert [thread.name for thread in threading.enumerate() if "flowlayers" in thread.name] == []
    assert dataset.state_dict()["step"] == 1


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 4), st.sampled_from(["state", "loop", None]))
def test_it_resumes_on_other_ranks_with_no_record_lost_or_repeated(stop, before, after, epoch_from):
    """A program may take the epoch to go on with from the state, or from its own loop, or never set one."""

    def run(rank, ranks, state, first, count):
        with pytest.MonkeyPatch.context() as monkeypatch:
            launch(monkeypatch, rank, ranks)
            dataset, batches = numbers(9).torch(), []
            if state:
                dataset.load_state_dict(json.loads(json.dumps(state)))
                assert dataset.state_dict() == state
            for epoch in range(first, 3):
                if epoch_from:
                    dataset.set_epoch(epoch)
                for batch in dataset:
                    batches.append(batch["n"].tolist())
                    if len(batches) == count:
                        return batches, dataset.state_dict(), epoch
            return batches, None, None

    first = [run(rank, before, None, 0, stop) for rank in range(before)]
    _, state, epoch = first[0]
    assert all(own == state for _, own, _ in first)
    rest = [run(rank, after, state, epoch if epoch_from == "loop" else state["epoch"], None) for rank in range(after)]
    steps = [step for ranks in (first, rest) for step in zip(*(own for own, _, _ in ranks), strict=True)]
    assert [list(itertools.chain(*step)) for step in steps] == taken(numbers(9).run(epochs=3))


@pytest.mark.parametrize("stop", [1, 3])
def test_a_stream_with_no_length_shards_and_resumes_too(tmp_path, monkeypatch, stop):
    fl.data.write_tar(tmp_path / "shards", [{"n": np.int64(n)} for n in range(12)], shard_size=5)
    stream = fl.Stream(fl.data.Tar(tmp_path / "shards", index=False, shuffle=True, batch_size=4))
    dataset, expected = stream.torch(), taken(stream.run(epochs=2))
    assert taken(itertools.islice(dataset, stop)) == expected[:stop]
    state = dataset.state_dict()
    launch(monkeypatch, 1, 2)
    (dataset := stream.torch()).load_state_dict(state)
    rest = [batch for _ in range(state["epoch"], 2) for batch in taken(list(dataset))]
    assert rest == [batch[2:] for batch in expected[stop:]]


def test_sharding_can_be_turned_off_or_stated(monkeypatch):
    launch(monkeypatch, 1, 2)
    assert taken(numbers(shuffle=False).torch()) == [[2, 3], [6, 7], [9]]
    assert taken(numbers(shuffle=False).torch(shard=False)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert taken(numbers(shuffle=False, rank=3, world_size=4).torch()) == [[3], [7], []]
    monkeypatch.delenv("RANK")
    with pytest.raises(SettingError, match="RANK=None and WORLD_SIZE=2"):
        taken(numbers().torch())


def test_a_process_group_decides_the_rank_also_for_a_spawned_worker(monkeypatch):
    dataset = numbers(shuffle=False).torch()
    launch(monkeypatch, 0, 4)
    with monkeypatch.context() as group:
        for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            group.setattr(torch.distributed, name, lambda value=value: value)
        pickled = pickle.dumps(dataset)
        assert taken(dataset) == [[2, 3], [6, 7], [9]]
    assert taken(pickle.loads(pickled)) == [[2, 3], [6, 7], [9]]


def test_another_streams_state_is_refused_at_once():
    with pytest.raises(SettingError, match="seed=1"):
        numbers().torch().load_state_dict(numbers(seed=1).torch().state_dict())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
    ],
)
def test_a_data_loader_gives_each_batch_once_and_in_order(options):
    stream = numbers(40)
    dataset, epochs = copy.deepcopy(stream.torch()), [taken(stream.epoch(number)) for number in range(6)]
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, **options)
    assert (len(loader), taken(loader), taken(loader)) == (10, *epochs[:2])
    dataset.set_epoch(5)
    assert taken(loader) == epochs[5]
    dataset.set_epoch(6)
    dataset.load_state_dict(dataset.state_dict() | {"epoch": 3, "step": 2})
    assert [taken(loader), taken(itertools.islice(loader, 1))] == [epochs[3][2:], epochs[4][:1]]
    if options:
        with pytest.raises(SettingError, match="cannot know how many batches"):
            dataset.state_dict()
    else:
        assert dataset.state_dict()["step"] == 1


def test_streamed_shards_resume_on_other_ranks_with_no_length(tmp_path, monkeypatch):
    fl.data.write_tar(tmp_path / "t", [{"label": number} for number in range(43)], shard_size=17)
    stream = fl.data.Tar(tmp_path / "t", index=False, shuffle=True, batch_size=7) | fl.parsers.Label()

    def on_ranks(ranks, state=None, steps=None):
        slices = []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            dataset = stream.torch()
            assert dataset
            if state:
                dataset.load_state_dict(state)
            slices.append([batch["label"].tolist() for batch in itertools.islice(dataset, steps)])
        return [list(itertools.chain(*batch)) for batch in zip(*slices, strict=True)], dataset.state_dict()

    before, state = on_ranks(2, steps=3)
    assert before + on_ranks(3, state)[0] == [batch["label"].tolist() for batch in stream.epoch(0)]
