"""Parser layers, which turn the fields of records into the arrays of a batch."""

from flowlayers.parsers.image import Image
from flowlayers.parsers.map import Map
from flowlayers.parsers.mnist import Mnist
from flowlayers.parsers.numbers import Array, Label
from flowlayers.parsers.prepare import prepare

__all__ = ["Array", "Image", "Label", "Map", "Mnist", "prepare"]
