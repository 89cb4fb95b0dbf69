"""WebDataset shards: plain tar files, in which members with the same key are one sample."""

import dataclasses
import io
import itertools
import logging
import os
import pickle
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.checks import one_of, whole
from flowlayers.data.index import FIELD, IndexBuilder
from flowlayers.data.indexed import IndexedSource, Metadata, add_index
from flowlayers.data.indexing import Indexing, replace_with_index
from flowlayers.data.locations import Location
from flowlayers.data.names import compressed_among, is_hidden, is_image_name
from flowlayers.data.source import NO_LABEL, Source
from flowlayers.data.storage import File, PathLike, Paths
from flowlayers.data.stored_index import find_entries
from flowlayers.data.tar_classes import FolderCounts, FolderLabels, Levels, folder_warnings, has_classes
from flowlayers.data.tar_members import Span, TarListing, list_tar
from flowlayers.data.tar_samples import (
    MANY_MEMBERS,
    METADATA_MEMBER,
    decode_member,
    encode_members,
    member_kinds,
    split_names,
)
from flowlayers.data.tar_stream import TarStream
from flowlayers.data.values import PackedBytes
from flowlayers.data.writing import Contents, Writable, staging
from flowlayers.errors import DataError, SettingError
from flowlayers.files import flush, refuse_existing
from flowlayers.stream.interfaces import Reader, Sequential, reader_of
from flowlayers.stream.rows import Record, Rows
from flowlayers.stream.settings import Settings

_KEY_ENDS = ("auto", "first_dot", "last_dot")
_log = logging.getLogger("flowlayers")


class Tar(IndexedSource):
    """The samples of one or several tar files, each in the order of its first member.

    `7.jpg`, `7.cls`, `7.seg.png` and `7.json` give the fields "image", "label", "seg" and "json". Labels, .npy, .json
    and .txt are decoded; other members stay bytes. Images in class folders, with no label members, are labelled by
    their folders. Each damaged stretch counts as one bad record, and the samples behind it stay readable.

    path: a file, a folder of .tar files, a URL, a glob or brace pattern such as `train-{000..146}.tar`, or a list.
    key_ends: where a member's key ends if its name has several dots: "first_dot", "last_dot", or "auto" to tell by
        the other names.
    index: with False, the files are streamed from start to end, and may be compressed. Reading starts at once, but the
        source has no length and no record numbers.

    The other keyword arguments are those of `IndexedSource` and `Settings`; docs/data.md lists them.
    """

    _unpacks = False
    """Whether it reads compressed archives too."""

    _stream: TarStream | None = None
    """Set if the source has no index."""

    def __init__(self, path: Paths, *, key_ends: str = "auto", index: bool = True, **options: Any) -> None:
        one_of("key_ends", key_ends, _KEY_ENDS)
        one_of("index", index, (True, False))
        self._key_ends, self._kind, self._has_index = key_ends, f"tar {key_ends}", index
        super().__init__(path, **options)

    def __len__(self) -> int:
        self._require_index()
        return super().__len__()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Record]:
        return super().__iter__() if self._stream is None else self._stream.records()

    def key(self, index: int) -> str:
        self._require_index()
        return super().key(index)

    def describe(self, index: int) -> str:
        return super().describe(index) if self._stream is None else self._stream.describe(index)

    def fingerprint(self) -> str:
        return super().fingerprint() if self._stream is None else self._stream.fingerprint()

    def _require_index(self) -> None:
        if self._stream is not None:
            raise _NoIndexError(
                f"{self!r} is read with index=False, so it has no length and no record numbers; give epoch_size= for"
                " a known number of steps, or leave index=False out"
            )

    def _open(self, metadata: Metadata, key_filter: Callable[[bytes], bool] | None) -> None:
        self._folder_labels: FolderLabels | None = None
        if not self._has_index:
            _refuse_random_access(self.settings)
            self._stream = TarStream(self._locations, self._key_ends, key_filter, self._limit, metadata)
            self.classes, self.color_order = self._stream.metadata.classes, self._stream.metadata.color_order
            return
        super()._open(metadata, key_filter)
        if self._indexing is not None:
            return
        levels, stated = self._index.notes["folders"], self.classes
        self._folder_labels = FolderLabels.of(levels, stated, repr(self))
        if self._folder_labels is not None:
            self.classes = self._folder_labels.classes
        for text in folder_warnings(levels, self._folder_labels, stated is not None, self._kept is not None):
            _log.warning("%r %s", self, text)

    def __reader__(self) -> Reader:
        if (stream := self._stream) is not None:
            _refuse_random_access(self.settings)
            sequential = Sequential(len(self._locations), stream.scan, stream.decode)
            return dataclasses.replace(super().__reader__(), preload=None, preload_in_order=None, sequential=sequential)
        order = None if self._folder_labels is None else self._packing_order
        return dataclasses.replace(super().__reader__(), packing_order=order)

    def labels(self) -> np.ndarray:
        """Returns every label. For class folders they come from the keys, and no record is read."""
        if self._labels is None and self._folder_labels is not None:
            labels = map(self._folder_labels, self._names(np.arange(len(self))))
            self._labels = np.fromiter((NO_LABEL if label is None else label for label in labels), np.int64)
        return super().labels()

    def split(self, fraction: float, *, seed: int = 0, stratified: bool = True) -> tuple[Source, Source]:
        """Labels that come from class folders do not stratify a split, so that stored positions in one stay valid."""
        return super().split(fraction, seed=seed, stratified=stratified and self._folder_labels is None)

    def _packing_order(self) -> list[int]:
        """Sorts class folders by name, as `Folder` would list them, and refuses to mix training and test data."""
        assert self._folder_labels is not None
        if self._folder_labels.parts and self._kept is None:
            raise DataError(
                f"{self!r} holds the parts {', '.join(self._folder_labels.parts)}, and packing them as one would mix"
                " training and test data; unpack it, and pack each part"
            )
        paths = [name.split("/") for name in self._names(np.arange(len(self)))]
        return sorted(range(len(self)), key=lambda index: [*paths[index][:-1], f"{paths[index][-1]}."])

    def _names(self, indices: np.ndarray) -> Iterator[str]:
        self._index.load(entries := self._entries(indices))
        return (os.fsdecode(self._index.key(entry)) for entry in entries.tolist())

    def _data_files(self, path: str) -> list[str]:
        if not os.path.isdir(path):
            return [path]
        names = [name for name in os.listdir(path) if not is_hidden(name)]
        chosen, packed = [name for name in names if name.lower().endswith(".tar")], compressed_among(names)
        if self._unpacks or not self._has_index:
            chosen += packed
        elif packed:
            fixes = "unzip them, or use `flowlayers pack`, or stream them with index=False"
            text = f"{len(packed)} compressed archives such as {packed[0]}; {fixes}"
            if not chosen:
                raise DataError(f"{path} holds no .tar files, but {text}")
            _log.warning("%s: passed over %s", path, text)
        if not chosen:
            raise DataError(f"{path} holds no .tar files")
        return [os.path.join(path, name) for name in sorted(chosen)]

    def _stored_metadata(self) -> list[Metadata]:
        stored = self._index.notes.get("about", [])
        return [Metadata.from_bytes(text, self._locations[number].name) for number, text in stored]

    def _joined_notes(self, notes: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
        if super()._joined_notes(notes) is None:
            return None
        counts, about = FolderCounts(), dict[str, int]()
        for number, each in enumerate(notes):
            counts.merge(each["folders"])
            for text in each["about"]:
                about.setdefault(text, number)
        levels = counts.levels()
        if {each["is_tree"] for each in notes} != {levels is not None and self._is_tree_of_images(levels)}:
            return None
        return {"folders": levels or [], "about": [[number, text] for text, number in about.items()]}

    def _list(self, file: File) -> list[TarListing]:
        return list_tar(file)

    def _is_tree_of_images(self, levels: Levels) -> bool:
        """Returns whether to make each image a record and skip other members. Most samples are one image."""
        return has_classes(levels)

    def _build_index(self, builder: IndexBuilder) -> None:
        """Indexes in two passes, as a name's meaning depends on all the archives. Listings wait on disk between."""
        folder_counts, known = FolderCounts(), set[str]()
        with tempfile.TemporaryFile() as waiting:
            count = 0
            for number, file in enumerate(self._files):
                notes = _FileNotes(self._key_ends)
                for listing in self._list(file):
                    key_ends = self._key_ends
                    if metadata := listing.members.pop(METADATA_MEMBER, None):
                        notes.about += self._keep_metadata(builder, number, metadata, listing)
                        key_ends = "first_dot" if key_ends == "auto" else key_ends  # our own keys have no dots
                    if not listing.members and not listing.faults and len(self._files) > 1:
                        listing.warnings.append("holds no samples")
                    split = split_names(listing.members, key_ends, known)
                    folder_counts.add(_samples(listing, split))
                    if self._indexing is not None:
                        notes.add(listing, split, metadata is not None)
                    pickle.dump((number, key_ends, listing), waiting)
                    count += 1
                if self._indexing is not None:
                    builder.notes.setdefault("files", []).append(notes.to_json())
            levels = folder_counts.levels()
            builder.notes["folders"] = levels or []
            is_tree = levels is not None and self._is_tree_of_images(levels)
            for each in builder.notes.get("files", []):
                each["is_tree"] = is_tree
            fields: dict[tuple[str, str], int] = {}
            waiting.seek(0)
            for _ in range(count):
                number, key_ends, listing = pickle.load(waiting)
                records = _image_samples(listing) if is_tree else _whole_samples(listing, key_ends, known)
                for key, sample in records:
                    ids = [fields.setdefault(kind, len(fields)) for kind in member_kinds(tuple(sample))]
                    spans = [(number, *span, field) for span, field in zip(sample.values(), ids, strict=True)]
                    builder.add(os.fsencode(key), spans)
                builder.notes["damage"] += [[number, fault.text] for fault in listing.faults if fault.is_certain]
                builder.notes["warnings"] += [[number, text] for text in listing.warnings]
        builder.notes["fields"] = list(fields)

    def _keep_metadata(self, builder: IndexBuilder, number: int, span: Span, listing: TarListing) -> list[str]:
        """Notes the text of a metadata member, and returns it in a list, which is empty if the member is damaged."""
        if any(fault.corrupt_member == METADATA_MEMBER for fault in listing.faults):
            return []
        text = self._files[number].read(span[0], min(span[1], self._limit)).decode(errors="replace")
        if text not in (known for _, known in builder.notes.setdefault("about", [])):
            builder.notes["about"].append([number, text])
        return [text]

    def _read(self, indices: np.ndarray) -> Rows:
        self._require_index()
        rows = super()._read(indices)
        if self._folder_labels is not None:
            rows.fields["label"] = list(map(self._folder_labels, self._names(indices)))
        return rows

    def _decode(self, values: PackedBytes, spans: np.ndarray, counts: np.ndarray) -> Rows:
        kinds = self._index.notes["fields"]
        members = zip((kinds[field] for field in spans[:, FIELD].tolist()), values, strict=True)
        records: list[Mapping[str, Any] | str] = []
        for count in counts.tolist():
            sample = list(itertools.islice(members, count))
            try:
                records.append({name: decode_member(suffix, data) for (name, suffix), data in sample})
            except DataError as error:
                records.append(str(error))
        return Rows.from_records(records)


class _NoIndexError(SettingError, TypeError):
    """It is also a `TypeError`, by which `list` and PyTorch know an iterable that has no length."""


def _refuse_random_access(settings: Settings) -> None:
    if settings.balanced or settings.random_skip:
        name = "balanced" if settings.balanced else "random_skip"
        raise SettingError(f"{name}= chooses records by their numbers, so it cannot go with index=False")


class _FileNotes:
    """What a stored index keeps of one tar, so that it can be opened with any choice of the others."""

    def __init__(self, key_ends: str) -> None:
        self.about: list[str] = []
        self._key_ends, self._counts = key_ends, FolderCounts()
        self._rules = set(_KEY_ENDS)
        """The values of `key_ends` that give the same samples."""

    def add(self, listing: TarListing, split: Mapping[str, tuple[str, str]], is_ours: bool) -> None:
        self._counts.add(_samples(listing, split))
        same = {rule for rule in ("first_dot", "last_dot") if split_names(listing.members, rule) == split}
        if len(same) == 2 or (is_ours and "first_dot" in same):
            same.add("auto")
        self._rules &= same | {self._key_ends}

    def to_json(self) -> dict[str, Any]:
        kinds = [f"tar {rule}" for rule in sorted(self._rules)]
        return {"kinds": kinds, "about": self.about, "folders": self._counts.to_json()}


def in_packing_order(source: Source) -> Source:
    """Returns `source` in the order in which to pack it, which differs only for an archive of class folders."""
    order = reader_of(source).packing_order
    return source if order is None else source.subset(order())


def _samples(listing: TarListing, split: Mapping[str, tuple[str, str]]) -> dict[str, dict[str, Span]]:
    """Groups members into samples, as {key: {ending: span}}."""
    samples: dict[str, dict[str, Span]] = {}
    for name, (key, ending) in split.items():
        samples.setdefault(key, {})[ending] = listing.members[name]
    return samples


def _whole_samples(listing: TarListing, key_ends: str, known: set[str]) -> Iterable[tuple[str, dict[str, Span]]]:
    """Returns the samples that no fault touches, and adds the keys of the others to that fault's text."""
    split = split_names(listing.members, key_ends, known)
    samples = _samples(listing, split)
    layouts = Counter(map(frozenset, samples.values()))
    usual = max(layouts, key=lambda layout: (layouts[layout], len(layout)), default=frozenset())
    if key_ends == "auto" and max(map(len, layouts), default=0) > max(MANY_MEMBERS, len(samples)):
        key = max(samples, key=lambda key: len(samples[key]))
        listing.warnings.append(
            f"is read with {len(samples[key])} members as the one sample {key!r}; if each is a sample, give"
            ' key_ends="last_dot", and if not, "first_dot"'
        )
    lost: set[str] = set()
    for fault in listing.faults:
        beside = (split[name][0] for name in fault.neighbours if name in split)
        keys = {key for key in beside if samples[key].keys() < usual}
        if not fault.is_certain and layouts[usual] + len(keys) < len(samples):
            continue  # other samples lack members too
        if fault.corrupt_member in split:
            keys.add(split[fault.corrupt_member][0])
        if keys:
            fault.is_certain = True
            fault.text += f" inside the sample with key {' and '.join(map(repr, sorted(keys)))}"
        lost |= keys
    return (item for item in samples.items() if item[0] not in lost)


def _image_samples(listing: TarListing) -> Iterable[tuple[str, dict[str, Span]]]:
    """Yields each image as a sample of its own, as in a folder on disk. A warning counts the other members."""
    if others := [name for name in listing.members if not is_image_name(name)]:
        listing.warnings.append(
            f"has {len(others)} members that are no images and are passed over, such as {others[0]}"
        )
    corrupt = {fault.corrupt_member for fault in listing.faults}
    for fault in listing.faults:
        if fault.corrupt_member:
            fault.text += f" inside the image {fault.corrupt_member!r}"
    for name, span in listing.members.items():
        if is_image_name(name) and name not in corrupt:
            key, _, suffix = name.rpartition(".")
            yield key, {suffix: span}


def write_tar(
    path: PathLike,
    records: Writable,
    *,
    shard_size: int | None = None,
    color_order: str | None = None,
    overwrite: bool = False,
) -> int:
    """Writes a source, or any iterable of records with any fields, as WebDataset samples, and returns their number.

    `path` is one tar file; or, with `shard_size`, a new folder of tar files of that many records each. It appears
    whole or not at all.
    """
    target, contents = Path(path).expanduser(), Contents.of(records)
    if shard_size is not None and target.exists():
        raise SettingError(f"{target} exists already; several tar files need a new folder, so that none is stale")
    if target.is_dir():
        raise SettingError(f"{target} is a folder; give the path of a .tar file")
    refuse_existing(target, overwrite)
    limit = None if shard_size is None else whole("shard_size", shard_size, 1) - 1
    metadata, samples = contents.metadata(color_order), contents.encoded(encode_members, color_order)
    with staging(target) as scratch:
        counts = [
            _write_archive(scratch / f"{number}", metadata, itertools.chain([first], itertools.islice(samples, limit)))
            for number, first in enumerate(samples)
        ]
        ready = scratch / "ready"
        ready.mkdir()
        names = [target.name] if shard_size is None else [f"{number:06d}.tar" for number in range(len(counts))]
        for number, name in enumerate(names):
            os.rename(scratch / f"{number}", ready / name)
        was_indexed = shard_size is None and any(find_entries([Location(str(target))]))
        if is_indexed := contents.is_indexed or was_indexed:
            add_index(Tar, [ready / name for name in names], Indexing(is_folder=shard_size is not None))
        refuse_existing(target, overwrite)
        if shard_size is not None:
            os.replace(ready, target)
        elif is_indexed:
            replace_with_index(ready / target.name, target)
        else:
            os.replace(ready / target.name, target)
        flush(target.absolute().parent)
    return sum(counts)


def _write_archive(path: Path, metadata: Metadata, samples: Iterator[tuple[bytes, dict[str, bytes]]]) -> int:
    count = 0
    with tarfile.open(path, "w") as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would remember every member

        for key, members in samples:
            plain = key.decode(errors="ignore").replace(".", "_").replace("/", "_")[:200]
            for ending, data in members.items():
                add(f"{plain}.{ending}", data)
            count += 1
        add(METADATA_MEMBER, metadata.to_bytes())
    flush(path)
    return count
