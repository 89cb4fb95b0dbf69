"""A pretrained backbone, given a new head and fine-tuned on a folder of photos.

    flowlayers train pipelines/finetune.py --data PHOTOS    one run, which holds out a fifth for its test
    python pipelines/finetune.py PHOTOS [BACKBONE]          five runs, so that each photo is held out once

PHOTOS holds a folder for each class, and the backbone is by default ResNet-18. The job is built in, as
`flowlayers train finetune`. docs/pretrained.md shows how to wire a backbone into a net of your own.
"""

import sys

from flowlayers.tools.finetune import build

if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    right = total = 0.0
    for fold in range(5):
        job = build(sys.argv[1], folds=5, fold=fold, backbone=sys.argv[2] if sys.argv[2:] else None)
        accuracy = job.run(quiet=True).evaluate(job.test.epoch(0))["accuracy"]
        print(f"fold {fold}: {accuracy:.1%}", flush=True)
        right, total = right + accuracy * len(job.test.source), total + len(job.test.source)
    print(f"five-fold accuracy: {right / total:.1%} of {total:.0f} photos")
