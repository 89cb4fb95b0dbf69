"""`flowlayers train finetune`: a pretrained backbone with a new head, for the task that the data's labels imply."""

from flowlayers.tools.finetune.job import build
from flowlayers.tools.finetune.trunks import resnet18

__all__ = ["build", "resnet18"]
