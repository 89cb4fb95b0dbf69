"""Matches by name the records that `Zip` joins."""

import itertools
import logging
import re
from collections.abc import Callable, Hashable, Iterable, Sequence

from flowlayers.data.image_folder import Folder
from flowlayers.data.names import is_image_name
from flowlayers.data.source import Source, Subset
from flowlayers.errors import DataError
from flowlayers.stream.interfaces import reader_of

_WORD = re.compile(r"[0-9]+|[^\W0-9_]+|/")
_LETTER_OR_NUMBER = re.compile(r"[0-9]+|.")
_PACKED_NUMBER = re.compile(r"^[0-9]{8}_")
_MOST_CHECKED = 50_000
_log = logging.getLogger("flowlayers")


def paired(source: Source, other: Source) -> Source:
    """Returns `other`, reordered so that its records line up with those of `source`.

    A folder's order is an accident of sorting, so two folders are paired by name. Any other order may be the user's
    choice, as in a list of pairs to compare: it is kept, with a warning if the names say otherwise.
    """
    are_folders = all(reader_of(each).is_directory for each in (source, other))
    if len(source) != len(other):
        unpaired = _without_partner(source, other, _partners(source, other)) if are_folders else ""
        raise DataError(
            f"Zip needs equal lengths, but {source!r} has {len(source)} and {other!r} {len(other)}{unpaired}"
        )
    named = sum(type(_root(each)).key is not Source.key for each in (source, other))
    count = len(source) if are_folders else min(len(source), _MOST_CHECKED)
    partners = _partners(source, other, count) if named else {}
    wrong = next((index for index in range(count) if partners.get(index) != index), None)
    if wrong is None:
        return other
    if are_folders and len(partners) == count:
        return other.subset([partners[index] for index in range(count)])
    if are_folders and 2 * len(partners) >= count:
        raise DataError(
            f"Zip: the names in {source!r} and {other!r} do not all pair{_without_partner(source, other, partners)}; "
            "to pair files whatever their names, give two list files"
        )
    # The rows of an array are named by their numbers, which say something only if they all pair.
    if are_folders or len(partners) == count or (2 * len(partners) > count and named == 2):
        found = f"{other.describe(partners[wrong])} has its name" if wrong in partners else "their names do not match"
        _log.warning(
            f"Zip pairs by position, so {source.describe(wrong)} goes with {other.describe(wrong)}, though {found}"
        )
    return other


def _root(source: Source) -> Source:
    return _root(source.parent) if isinstance(source, Subset) else source


def _without_partner(source: Source, other: Source, partners: dict[int, int]) -> str:
    """Returns the end of a message, which names the first record of each source that has no partner."""
    sides = (source, set(partners)), (other, set(partners.values()))
    unpaired = [next((side.describe(i) for i in range(len(side)) if i not in found), None) for side, found in sides]
    return f"; nothing goes with {', nor with '.join(filter(None, unpaired))}" if partners else ""


def _partners(source: Source, other: Source, count: int | None = None) -> dict[int, int]:
    """Maps indices of `source` to the like-named ones of `other`, using the comparison that matches the most."""
    stems = _stems(source, count), _stems(other, count)
    if stems[0] == stems[1]:
        return {index: index for index in range(len(stems[0]))}
    best: dict[int, int] = {}
    for compared in _COMPARISONS:
        mine, theirs = ({name: index for index, name in enumerate(compared(each))} for each in stems)
        if (len(mine), len(theirs)) == (len(stems[0]), len(stems[1])):  # it tells each record from the others
            best = max(best, {index: theirs[name] for name, index in mine.items() if name in theirs}, key=len)
        if len(best) == min(map(len, stems)):
            break
    return best


def _stems(source: Source, count: int | None) -> list[str]:
    """Returns the first `count` names, without an image's suffix or the number that packing puts in front."""
    keys: Iterable[str] = map(source.key, range(count or len(source)))
    if not isinstance(_root(source), Folder):
        keys = (_PACKED_NUMBER.sub("", key) for key in keys)
    return [key.rpartition(".")[0] if is_image_name(key) else key for key in keys]


def _distinctive(stems: Sequence[str]) -> list[Hashable]:
    """Returns each name's words and numbers without those that all share, so `img_07` matches `7_mask`."""
    return _middles([[word.lstrip("0") for word in _WORD.findall(stem.lower())] for stem in stems])


def _middles(words: Sequence[list[str]]) -> list[Hashable]:
    """Strips from each list the prefix and the suffix that all the lists share."""
    start = _shared_start(words)
    end = _shared_start([each[start:][::-1] for each in words])
    return [tuple(each[start : len(each) - end]) for each in words]


def _shared_start(words: Sequence[list[str]]) -> int:
    """Returns the length of the lists' common prefix, which is that of the least and the greatest list."""
    pairs = zip(min(words), max(words), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _file_names(stems: Sequence[str]) -> list[str]:
    return [stem.rpartition("/")[2] for stem in stems]


def _in_folders(stems: Sequence[str]) -> list[Hashable]:
    return list(zip((stem.rpartition("/")[0] for stem in stems), _distinctive(_file_names(stems)), strict=True))


def _numbers(stems: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(word.lstrip("0") for word in _WORD.findall(stem) if word.isdecimal()) for stem in stems]


def _without_shared_letters(stems: Sequence[str]) -> list[Hashable]:
    """Strips the letters that all names start or end with, so that `catmask` matches `cat`."""
    return _middles([_LETTER_OR_NUMBER.findall(stem) for stem in stems])


def _first_numbers(stems: Sequence[str]) -> list[Hashable]:
    """Returns each name's first number, so that a degraded copy named `12_0.8_0.2` matches its original `12`."""
    return [numbers[:1] for numbers in _numbers(stems)]


_COMPARISONS: tuple[Callable[[Sequence[str]], Sequence[Hashable]], ...] = (
    list,
    _file_names,
    _numbers,
    _distinctive,
    _in_folders,
    lambda stems: _distinctive(_file_names(stems)),
    _without_shared_letters,
    _first_numbers,
)
"""Ways to compare names, from the strictest."""
