"""The Coco source, which reads the boxes and keypoints of a JSON file in COCO's format."""

import io
import json
import os
import posixpath
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.data.indexed import REMOTE_READERS
from flowlayers.data.linked_files import LinkedFiles, folder_of
from flowlayers.data.locations import open_files
from flowlayers.data.names import PackedNames, labels_by_name, some_of
from flowlayers.data.source import MAX_RECORD_BYTES, NO_LABEL, BulkSource, class_names, evenly_spaced
from flowlayers.data.storage import File, PathLike, is_url
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows, as_objects

_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_LARGEST = float(np.finfo(np.float32).max) / 2


class Coco(BulkSource):
    """Reads COCO's JSON. Each of its images is a record, with or without objects, and crowd regions are left out.

    The fields are "image", the file's bytes; "image_id"; "boxes", float32 (n, 4) as x1, y1, x2, y2 in pixels;
    "labels", int64 (n,); and, if the file has any, "keypoints", float32 (n, k, 3) as x, y and visibility.

    path: the JSON file, or its URL.
    root: the folder or URL that the file names start from. By default it is the JSON file's own, or the usual place
        beside it: `val2017` for `annotations/instances_val2017.json`, or `images`.
    classes: the category names in the order of their labels. By default they are in the order of their ids.
    max_record_bytes: a larger image is a bad record.
    retries, storage_options: for URLs, how often to try a request again, and arguments for fsspec.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        root: PathLike | None = None,
        classes: Sequence[str] | None = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
        retries: int = 5,
        storage_options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        limit, retries = whole("max_record_bytes", max_record_bytes, 1), whole("retries", retries, 0)
        file, *others = open_files(path, True, retries, storage_options)
        if others:
            raise SettingError(f"Coco reads one file, but {path} names {len(others) + 1}; join several with a Mix")
        self._name, document = file.name, _read_document(file)
        self.classes, labels = self._read_categories(document["categories"], class_names(classes))
        self._read_annotations(document["annotations"], self._read_images(document["images"]), labels)
        sample = [self._path(index) for index in evenly_spaced(len(self))]
        roots = _usual_roots(file) if root is None else [os.fspath(root)]
        places = [LinkedFiles(file.name, each, limit, retries, storage_options) for each in roots]
        if (linked := next((place for place in places if place.finds_any(sample)), None)) is None:
            missing = places[0].describe(sample[0])
            raise DataError(f"{self!r} names files that do not exist, such as {missing}; say where with root=")
        self._linked = linked
        self._local, self._readers = not linked.is_remote, REMOTE_READERS if linked.is_remote else 1

    def __len__(self) -> int:
        return len(self._paths)

    def key(self, index: int) -> str:
        return self._linked.key(self._path(index))

    def describe(self, index: int) -> str:
        return self._linked.describe(self._path(index))

    def fingerprint(self) -> str:
        """Hashes every name and annotation, and the contents of evenly spaced files."""
        sums = self._linked.checksums([self._path(index) for index in evenly_spaced(len(self))])
        arrays = [zlib.crc32(each.tobytes()) for each in (self._starts, *self._objects.values())]
        return digest(zlib.crc32(self._paths.joined), arrays, sums)

    def labels(self) -> np.ndarray:
        """Returns no label for any record, since an image has one for each object. A split is then not stratified."""
        return np.full(len(self), NO_LABEL)

    def _path(self, index: int) -> str:
        return self._paths[index].decode(errors="surrogatepass")

    def _read(self, indices: np.ndarray) -> Rows:
        rows, images = Rows(len(indices)), list[bytes | None]()
        files = self._linked.read([self._path(index) for index in indices.tolist()])
        for row, (index, data) in enumerate(zip(indices.tolist(), files, strict=True)):
            images.append(data if isinstance(data, bytes) else None)
            if fault := data if isinstance(data, str) else self._faults.get(index) or self._check_size(index, data):
                rows.bad[row] = fault
        rows.fields = {"image": images, "image_id": self._ids[indices]}
        spans = [slice(self._starts[index], self._starts[index + 1]) for index in indices.tolist()]
        # These are objects in every batch, also in one whose images happen to have equally many annotations.
        rows.fields |= {name: as_objects([own[span].copy() for span in spans]) for name, own in self._objects.items()}
        return rows

    def _check_size(self, index: int, data: bytes) -> str | None:
        """Returns a fault if the picture was resized or turned after it was annotated, as its boxes would miss."""
        stated = tuple(self._sizes[index].tolist())
        if not all(stated) or (size := _upright_size(data)) in (None, stated):
            return None
        assert size is not None
        turned = " when upright, as its EXIF orientation says" if size == stated[::-1] else ""
        return f"is {size[0]} wide and {size[1]} high{turned}, but {self!r} annotates it as {stated[0]} by {stated[1]}"

    def _read_categories(self, entries: list[Any], classes: list[str] | None) -> tuple[list[str], dict[str, int]]:
        """Returns the classes, and the label of each category's id."""
        names: dict[str, str] = {}
        for number, entry in enumerate(entries):
            identifier = self._identifier(entry, "id", f"categories[{number}]")
            name = str(entry.get("name") or identifier).strip()
            if names.setdefault(identifier, name) != name:
                raise DataError(
                    f"{self!r}: the categories {names[identifier]!r} and {name!r} have one id, {identifier}"
                )
        ordered = sorted(names, key=lambda each: (0, int(each)) if _is_whole(each) else (1, each))
        if classes is None:
            return [names[each] for each in ordered], {each: label for label, each in enumerate(ordered)}
        labels = labels_by_name(classes)
        if unknown := [name for name in names.values() if name not in labels]:
            raise DataError(f"{self!r} has categories that are not in classes=: {some_of(unknown)}")
        return classes, {each: labels[name] for each, name in names.items()}

    def _read_images(self, entries: list[Any]) -> dict[str, int]:
        """Keeps each image's name, id and size, and returns the record of each id."""
        self._paths, self._sizes, records = PackedNames(), np.zeros((len(entries), 2), np.int64), dict[str, int]()
        for number, entry in enumerate(entries):
            identifier = self._identifier(entry, "id", f"images[{number}]")
            if records.setdefault(identifier, number) != number:
                raise DataError(
                    f"{self!r}: images[{records[identifier]}] and images[{number}] have one id, {identifier}"
                )
            if not (isinstance(path := entry.get("file_name"), str) and path):
                raise DataError(f"{self!r}: images[{number}] needs a file_name, but is {entry!r:.100}")
            self._paths.append(path.encode(errors="surrogatepass"))
            size = _numbers([entry.get("width"), entry.get("height")])
            if size is not None and all(0 < side < 2**31 for side in size):
                self._sizes[number] = size
        if not records:
            raise DataError(f"{self!r} holds no records")
        ids = list(records)
        self._ids = np.array(list(map(int, ids)), np.int64) if all(map(_is_whole, ids)) else as_objects(ids)
        return records

    def _read_annotations(self, entries: list[Any], records: Mapping[str, int], labels: Mapping[str, int]) -> None:
        """Keeps the objects, sorted by record. An annotation that cannot be used makes its image a bad record."""
        self._faults: dict[int, str] = {}
        owners, objects, strays = [], [], []
        for number, entry in enumerate(entries):
            if (record := records.get(image := self._identifier(entry, "image_id", f"annotations[{number}]"))) is None:
                strays.append(image)
            elif entry.get("iscrowd") not in (1, "1"):
                try:
                    objects.append(_read_object(entry, labels))
                    owners.append(record)
                except DataError as error:
                    self._faults.setdefault(record, f"annotations[{number}] of {self!r} {error}")
        if self._faults and not objects:
            raise DataError(f"no annotation can be used: {next(iter(self._faults.values()))}")
        self.damage = tuple(
            f"{self!r}: it annotates the image {each}, but lists none" for each in dict.fromkeys(strays)
        )
        order = np.argsort(np.array(owners, np.int64), kind="stable")
        self._starts = np.searchsorted(np.array(owners, np.int64)[order], np.arange(len(self) + 1))
        boxes = np.array([box for box, _, _ in objects], np.float32).reshape(-1, 4)
        numbers = np.array([label for _, label, _ in objects], np.int64)
        self._objects: dict[str, np.ndarray] = {"boxes": boxes[order], "labels": numbers[order]}
        if most := max((len(points) for _, _, points in objects), default=0):
            keypoints = np.zeros((len(objects), most), np.float32)
            for row, (_, _, points) in zip(keypoints, objects, strict=True):
                row[: len(points)] = points
            self._objects["keypoints"] = keypoints.reshape(len(objects), -1, 3)[order]

    def _identifier(self, entry: Any, name: str, place: str) -> str:
        if not isinstance(entry, dict) or (identifier := _as_identifier(entry.get(name))) is None:
            raise DataError(f"{self!r}: {place} needs a number or a name as its {name!r}, but is {entry!r:.100}")
        return identifier


def _read_document(file: File) -> dict[str, list[Any]]:
    """Returns the file's images, annotations and categories. Polygons, which are most of it, are dropped at once."""

    def without_polygons(entry: dict[str, Any]) -> dict[str, Any]:
        entry.pop("segmentation", None)
        return entry

    try:
        with file.open() as opened:
            document = json.load(opened, object_hook=without_polygons)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.name} is not valid JSON ({error})") from error
    if not isinstance(document, dict) or "images" not in document:
        found = f"the keys {some_of(list(document))}" if isinstance(document, dict) else "no object at its top"
        raise DataError(f"{file.name} is not in COCO's format, which lists 'images' and 'annotations'; it has {found}")
    lists = {name: document.get(name) or [] for name in ("images", "annotations", "categories")}
    if odd := [name for name, entries in lists.items() if not isinstance(entries, list)]:
        raise DataError(f"{file.name}: {odd[0]!r} must be a list, but is {lists[odd[0]]!r:.100}")
    return lists


def _read_object(entry: Mapping[str, Any], labels: Mapping[str, int]) -> tuple[list[float], int, list[float]]:
    """Returns an annotation's corners, its label and its keypoints."""
    box, points = _numbers(entry.get("bbox")), _numbers(entry.get("keypoints") or [])
    if box is None or len(box) != 4 or min(box[2:]) < 0:
        raise DataError(f"needs a bbox of x, y and a width and a height from 0 up, but has {entry.get('bbox')!r:.100}")
    if points is None or len(points) % 3:
        raise DataError(f"needs keypoints of x, y and visibility each, but has {entry['keypoints']!r:.100}")
    if (label := labels.get(_as_identifier(entry.get("category_id")) or "")) is None:
        raise DataError(f"has the category_id {entry.get('category_id')!r:.100}, which is not among the categories")
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]], label, points


def _numbers(values: Any) -> list[float] | None:
    """Returns a list of finite numbers as floats, or None for anything else. Some exporters put them in quotes."""
    try:
        numbers = list(map(float, values)) if isinstance(values, list) else None
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if numbers is not None and all(abs(number) < _LARGEST for number in numbers) else None


def _as_identifier(value: Any) -> str | None:
    """Returns an id as text, so that 7, 7.0 and "7" are one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int | str) else None


def _is_whole(identifier: str) -> bool:
    digits = identifier.removeprefix("-")
    return digits.isdecimal() and len(digits) <= 18 and str(int(identifier)) == identifier


def _usual_roots(file: File) -> list[str]:
    folder = folder_of(file)
    if is_url(folder):
        return [folder]
    stem = posixpath.splitext(os.path.basename(file.name))[0]
    parts, above = dict.fromkeys([stem.rpartition("_")[2], stem]), os.path.normpath(os.path.join(folder, os.pardir))
    # A part's own folder comes first, since the parts of a data set may number their files alike.
    own = [
        os.path.join(top, *middle, part) for top in (folder, above) for middle in ((), ("images",)) for part in parts
    ]
    shared = [os.path.join(folder, "images"), os.path.join(above, "images"), above]
    return [*filter(os.path.isdir, own), folder, *filter(os.path.isdir, shared)]


def _upright_size(data: bytes) -> tuple[int, int] | None:
    """Returns the width and the height of a JPEG, PNG or WebP from its header. Any other file is left to the parser."""
    import PIL.Image  # A program that reads no annotations need not load it.

    try:
        with PIL.Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")) as image:
            exif = PIL.Image.Exif()
            exif.load(image.info.get("exif", b""))
            return (image.height, image.width) if exif.get(_ORIENTATION) in _SIDEWAYS else image.size
    except (OSError, ValueError, SyntaxError, struct.error, PIL.Image.DecompressionBombError):
        return None
