"""Runs the DDP example in float64, where the order of a sum does not show, and logs each rank's labels.

torchrun ... watched_ddp.py LOGS STALL_AT ARGUMENTS...

Step STALL_AT never ends, so that a test can kill the run at a known place.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from torch.nn import functional

logs, stall_at, cross_entropy, steps = Path(sys.argv[1]), int(sys.argv[2]), functional.cross_entropy, []


def logged(scores, labels, **options):
    steps.append(labels.tolist())
    (logs / f"{os.environ['RANK']}.json").write_text(json.dumps(steps))
    if len(steps) == stall_at:
        (logs / f"{os.getpid()}.stalled").touch()
        signal.pause()
    return cross_entropy(scores, labels, **options)


functional.cross_entropy = logged
torch.set_default_dtype(torch.float64)
torch.nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: inputs[0].double())
signal.alarm(300)  # No rank outlives a test that has failed.
del sys.argv[1:3]
runpy.run_path(str(Path(__file__).parents[2] / "pipelines/pytorch_ddp.py"), run_name="__main__")
