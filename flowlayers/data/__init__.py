"""Data layers, which start a stream, and their writers."""

from flowlayers.data.coco import Coco
from flowlayers.data.combine import Mix, Zip
from flowlayers.data.idx import Idx
from flowlayers.data.image_folder import Folder
from flowlayers.data.in_memory import Arrays, Records
from flowlayers.data.lmdb import Lmdb, write_lmdb
from flowlayers.data.shard import Shard, write_shard
from flowlayers.data.source import Source
from flowlayers.data.table import Table
from flowlayers.data.tar import Tar, write_tar
from flowlayers.data.train_test import train_test

__all__ = [
    "Arrays",
    "Coco",
    "Folder",
    "Idx",
    "Lmdb",
    "Mix",
    "Records",
    "Shard",
    "Source",
    "Table",
    "Tar",
    "Zip",
    "train_test",
    "write_lmdb",
    "write_shard",
    "write_tar",
]
