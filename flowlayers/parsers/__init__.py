"""Parser layers, which turn the fields of records into the arrays of a batch."""

from flowlayers.parsers.boxes import Boxes
from flowlayers.parsers.image import Image
from flowlayers.parsers.map import Map
from flowlayers.parsers.mixup import MixUp
from flowlayers.parsers.mnist import Mnist
from flowlayers.parsers.numbers import Array, Label
from flowlayers.parsers.prepare import prepare
from flowlayers.parsers.views import Views

__all__ = ["Array", "Boxes", "Image", "Label", "Map", "MixUp", "Mnist", "Views", "prepare"]
