import contextlib
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.stream.sources import encoded, scene

torch = pytest.importorskip("torch")
HERE = Path(__file__).resolve().parent
RECORDS = 6 * 32 + 2
"""An epoch has 7 steps, and its last batch leaves one of three ranks with no record."""


@contextlib.contextmanager
def torchrun(ranks, logs, stall_at, *arguments):
    logs.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--master-port", port, HERE / "watched_ddp.py", logs, stall_at, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(list(map(str, command)), env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def global_batches(logs, ranks):
    slices = [json.loads((logs / f"{rank}.json").read_text()) for rank in range(ranks)]
    return [list(itertools.chain(*step)) for step in zip(*slices, strict=True)]


def test_the_example_is_killed_on_two_processes_and_resumes_on_three(tmp_path, request):
    photos, checkpoint = tmp_path / "photos", tmp_path / "checkpoint.pt"
    for number in range(RECORDS):  # Each photo is its own class, so that a label names a record.
        (photos / f"photo{number}").mkdir(parents=True)
        (photos / f"photo{number}/a.jpg").write_bytes(encoded(scene(seed=number)))
    example = runpy.run_path(str(HERE.parents[1] / "pipelines/pytorch_ddp.py"))
    batches = list(example["photos"](photos).run(epochs=2))

    with torchrun(2, tmp_path / "first", 7, photos, checkpoint, 2) as process:
        while len(stalled := list((tmp_path / "first").glob("*.stalled"))) < 2:
            assert process.poll() is None
            time.sleep(0.1)
        for pid in (process.pid, *(int(path.stem) for path in stalled)):
            os.kill(pid, signal.SIGKILL)
    with torchrun(3, tmp_path / "second", 0, photos, checkpoint, 2) as process:
        assert process.wait() == 0

    # The update of step 6 died with the first run, whose checkpoint is from step 5.
    trained = global_batches(tmp_path / "first", 2)[:5] + global_batches(tmp_path / "second", 3)
    assert trained == [batch["label"].tolist() for batch in batches]
    assert sorted(itertools.chain(*trained[:7])) == sorted(itertools.chain(*trained[7:])) == list(range(RECORDS))

    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    net = example["small_net"](RECORDS)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        scores, labels = net(torch.from_numpy(batch["image"]).double()), torch.from_numpy(batch["label"])
        (torch.nn.functional.cross_entropy(scores, labels, reduction="sum") / 32).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(checkpoint)["net"], net.state_dict())
