"""The Image parser's settings and their checks. `image_batch.py` does the work."""

import base64
import contextlib
import dataclasses
import functools
import os
import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from flowlayers.checks import finite, is_whole, one_of, whole
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers.augmentation import Geometry, Size
from flowlayers.parsers.decoding import DecodedCache
from flowlayers.parsers.headers import read_header
from flowlayers.parsers.image_batch import parse_images
from flowlayers.parsers.image_config import ImageConfig
from flowlayers.parsers.policies import MOST_MAGNITUDE, TRIVIAL_AUGMENT, Policy, rand_augment
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.interfaces import Context, DataLayer, Parser, Transform, first_record, reader_of
from flowlayers.stream.rows import Rows
from flowlayers.wire.binary import read_mean
from flowlayers.wire.images import image_format

_EVALUATION_CROP = 0.875
_DEFAULT_PADDING = 4
_SPEED_ONLY = ("cache_bytes", "max_pixels", "contiguous", "mean_file")


@dataclass(frozen=True, eq=False)
class Image(Parser):
    """Decodes, resizes, augments and normalises images, to (N, C, H, W) views of channels-last memory.

    The values are `(pixel - mean) * scale / std`, from upright pixels of 0 to 255.

    size: a side, or (height, width). Without it images keep their size, which must then be the same for all.
    crop: None stretches the whole image to `size`. "center" and "random" cut `size` out of it, after `resize`.
        "padded" is "random" after adding `padding` black pixels (4 by default) all round. "random_resized" scales a
        random box, with a share of the image in `area` and a width-to-height ratio in `aspect`.
    resize: the shorter side, or (height, width), to scale to before cropping.
    antialias: average over areas when shrinking. Otherwise resizing is bilinear.
    reduced_decoding: decode a JPEG at 1/2, 1/4 or 1/8 of its size where that leaves at least the pixels needed.
    mirror: flip half of the images left to right.
    brightness, contrast, saturation, hue: the strengths of colour jitter; hue is in turns, up to 0.5.
    rand_augment: RandAugment's (operations, magnitude), such as (2, 9). The magnitude is from 0 to 30.
    trivial_augment: apply TrivialAugment, with its wide ranges.
    cutout: the side of a random square to set to 0 in the output.
    erase: the probability of random erasing, which sets a box with a share of the output in `erase_area` to 0. With
        `erase_noise` it gets standard normal noise instead, or uniform bytes if the `dtype` is "uint8".
    mean, std: a number, or one for each output channel. `mean` may also be a (C, H, W) image, subtracted before the
        crop, and `mean_file` reads one from a .binaryproto, a SINGA record or a .npy.
    color: "rgb", "bgr" or "grey". By default files decode to RGB, a TIFF with further bands gives them all, and raw
        images keep their channels. Raw colour images keep their stored order unless their source has a `color_order`.
    value_range: the stored values that become 0 and 255, in files of more than 8 bits; those beyond are clipped. By
        default unsigned integers span their type, floats span 0 to 1, and a file of other values is a bad record.
    dtype: "float32", or "uint8" for pixels that are not normalised.
    contiguous: give plain NCHW memory, at the cost of a copy.
    masks: fields of class ids that share the image's crop and mirror. They become int64 (N, H, W), with `mask_fill`
        where there is padding.
    targets: fields of numbers that do the same, and become float32 (N, C, H, W), neither jittered nor normalised.
    boxes: fields of (n, 4) boxes that do the same, as x1, y1, x2, y2 in pixels. They become (N,) objects, each a
        float32 (n, 4). A box is clipped to the picture, and is zeros if it has left it; `Boxes` drops those.
    keypoints: fields of (..., k, 3) x, y and visibility, which also become objects. A keypoint that leaves the picture
        or has a visibility of 0 is zeros. Points of (..., k, 2) are moved wherever they go.
    mirror_pairs: the pairs of keypoints that swap in a mirrored image, such as the left and the right eye.
    cache_bytes: memory for decoded images, to spare later epochs the decoding. It never changes a pixel.
    max_pixels: a larger image is a bad record, and is not decoded.
    field, to: the field to read, and the one to write if that is another.
    """

    size: int | Size | None = None
    _: KW_ONLY
    crop: Literal["center", "random", "padded", "random_resized"] | None = None
    resize: int | Size | None = None
    padding: int | None = None
    area: tuple[float, float] = (0.08, 1.0)
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    antialias: bool = False
    reduced_decoding: bool = True
    mirror: bool = False
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    hue: float = 0
    rand_augment: tuple[int, float] | None = None
    trivial_augment: bool = False
    cutout: int = 0
    erase: float = 0
    erase_area: tuple[float, float] = (0.02, 0.33)
    erase_noise: bool = False
    mean: float | Sequence[float] | np.ndarray = 0
    mean_file: str | os.PathLike[str] | None = None
    std: float | Sequence[float] = 1
    scale: float = 1
    color: Literal["rgb", "bgr", "grey"] | None = None
    value_range: tuple[float, float] | None = None
    dtype: Literal["float32", "uint8"] = "float32"
    contiguous: bool = False
    masks: Sequence[str] = ()
    mask_fill: int = 255
    targets: Sequence[str] = ()
    boxes: Sequence[str] = ()
    keypoints: Sequence[str] = ()
    mirror_pairs: Sequence[tuple[int, int]] | None = None
    cache_bytes: int = 0
    max_pixels: int = 1 << 27
    field: str = "image"
    to: str | None = None

    def __post_init__(self) -> None:
        for name, spellings in (("crop", {"centre": "center"}), ("color", {"gray": "grey"})):
            object.__setattr__(self, name, spellings.get(getattr(self, name), getattr(self, name)))
        for name in ("masks", "targets", "boxes", "keypoints"):
            fields = getattr(self, name)
            object.__setattr__(self, name, (fields,) if isinstance(fields, str) else tuple(fields))
        one_of("color", self.color, (None, "rgb", "bgr", "grey"))
        one_of("dtype", self.dtype, ("float32", "uint8"))
        for name in ("antialias", "reduced_decoding", "mirror", "trivial_augment", "erase_noise", "contiguous"):
            one_of(name, getattr(self, name), (False, True))
        if not is_whole(self.mask_fill):
            raise SettingError(f"mask_fill must be a whole number, but is {self.mask_fill!r}")
        if self.field in (*self.masks, *self.targets):
            raise SettingError(f"{self.field!r} is the image, so it cannot also be one of masks= or targets=")
        for name in (*self.boxes, *self.keypoints):
            if (self.field, *self.masks, *self.targets, *self.boxes, *self.keypoints).count(name) > 1:
                raise SettingError(f"{name!r} is named twice among field=, masks=, targets=, boxes= and keypoints=")
        _ = self._config  # refuses bad settings now, and not at the first batch

    def __transform__(self) -> Transform:
        fields = {self.to or self.field: self.field} | {name: name for name in self._config.annotations}
        parse = functools.partial(parse_images, self._config)
        return Transform(parse, self._signature, fields, self._describe_preprocessing, per_record=True)

    def apply(self, image: Any, color_order: str | None = None) -> np.ndarray:
        """Parses one file's bytes or one raw image to (C, H, W). Its random draws are the same on every call."""
        rows = Rows(1, {self.field: [image]})
        parse_images(self._config, rows, Context(0, 0, np.zeros(1, np.int64), 0, BufferPool(), color_order))
        if rows.bad:
            raise DataError(rows.bad[0])
        return np.asarray(rows.fields[self.to or self.field][0])

    def _signature(self) -> object:
        """Lists only settings that differ from their defaults, so that adding one keeps old positions valid."""
        settings = {}
        for field in dataclasses.fields(self):
            if field.name not in ("mean", *_SPEED_ONLY):
                value = np.asarray(getattr(self, field.name)).tolist()
                if value != np.asarray(field.default).tolist():
                    settings[field.name] = _as_floats(value)
        return settings | {"mean": zlib.crc32(self._config.mean.tobytes())}

    def _describe_preprocessing(self, source: DataLayer) -> dict[str, Any]:
        geometry = self._config.geometry
        crop, resize = ("center" if geometry.crop else None), geometry.resize
        order = reader_of(source).color_order(self.field)
        mean = self._config.stored_mean(order)
        if geometry.crop == "random_resized" and geometry.size:
            height, width = (round(side / _EVALUATION_CROP) for side in geometry.size)
            resize = height if height == width else (height, width)
            if mean.ndim == 3:  # A mean image has the output's size, so the whole image is stretched to that.
                crop, resize = None, None
        channels, stored = None, None
        if (first := first_record(source).get(self.field)) is not None:
            channels = _channels_of(first)
            stored = list(np.shape(first)[-2:]) if np.ndim(first) in (2, 3) else None
        color = self.color
        if color is not None:
            channels = 1 if color == "grey" else 3
        elif channels == 1:
            color = "grey"
        elif stored is None or order is not None:  # Files decode to RGB, and so do raw images of a known order.
            color = "rgb"
        description = {
            "size": list(geometry.size) if geometry.size else None,
            "crop": crop,
            "resize": list(resize) if isinstance(resize, tuple) else resize,
            "stored_size": stored,
            "antialias": bool(self.antialias),
            "reduced_decoding": bool(self.reduced_decoding),
            "channels": channels,
            "color": color,
            "raw_order": order,
            "mean": mean.tolist() if mean.ndim == 1 else _encode_mean(mean),
            "std": np.ravel(self.std).tolist(),
            "scale": float(self.scale),
            "dtype": self.dtype,  # This tells `predict` whether uint8 pixels of the net's size may be parsed already.
        }
        if self._config.value_range:
            description["value_range"] = list(self._config.value_range)
        return {self.to or self.field: description}

    @functools.cached_property
    def _config(self) -> ImageConfig:
        mean, std = self._read_mean(), _numbers("std", self.std).reshape(-1)
        if not std.all() or _numbers("scale", self.scale).ndim:
            raise SettingError(f"Image needs a std without zeros and one scale, not {self.std!r} and {self.scale!r}")
        gain = (self.scale / std).astype(np.float32)
        if self.dtype == "uint8" and (mean.any() or (gain != 1).any()):
            raise SettingError("dtype='uint8' cannot hold normalised values; leave out mean, std and scale")
        strengths = _numbers("colour jitter", (self.brightness, self.contrast, self.saturation, self.hue))
        if (strengths < 0).any() or self.hue > 0.5:
            raise SettingError(f"colour jitter needs strengths of 0 or more, and hue up to 0.5, not {strengths}")
        policy = self._policy()
        if policy and mean.ndim == 3:
            raise SettingError("a mean image cannot follow RandAugment or TrivialAugment; give one mean a channel")
        if not 0 <= finite("erase", self.erase) <= 1:
            raise SettingError(f"erase is a probability, from 0 to 1, but is {self.erase!r}")
        area = _numbers("erase_area", self.erase_area)
        if area.shape != (2,) or not 0 < area[0] <= area[1] <= 1:
            raise SettingError(f"erase_area must be (least, most), above 0 and at most 1, not {self.erase_area!r}")
        return ImageConfig(
            field=self.field,
            to=self.to or self.field,
            geometry=self._geometry(),
            antialias=self.antialias,
            reduced_decoding=self.reduced_decoding,
            mirror=bool(self.mirror),
            jitter=tuple(strengths.tolist()) if strengths.any() else None,
            policy=policy,
            cutout=whole("cutout", self.cutout, 0),
            erase=float(self.erase),
            erase_area=(float(area[0]), float(area[1])),
            erase_noise=self.erase_noise,
            mean=mean,
            mean_is_stored=self.mean_file is not None,
            gain=gain,
            color=self.color,
            value_range=_value_range(self.value_range),
            dtype=np.dtype(self.dtype),
            contiguous=self.contiguous,
            masks=self.masks,
            mask_fill=self.mask_fill,
            targets=self.targets,
            boxes=self.boxes,
            keypoints=self.keypoints,
            mirror_pairs=self._mirror_pairs(),
            cache=DecodedCache(whole("cache_bytes", self.cache_bytes, 0)),
            max_pixels=whole("max_pixels", self.max_pixels, 1),
        )

    def _policy(self) -> Policy | None:
        if self.rand_augment is None:
            return TRIVIAL_AUGMENT if self.trivial_augment else None
        if self.trivial_augment:
            raise SettingError("Image takes rand_augment= or trivial_augment=, but not both")
        given = self.rand_augment
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise SettingError(f"rand_augment must be (operations, magnitude), such as (2, 9), not {given!r}")
        if not 0 <= finite("rand_augment's magnitude", given[1]) <= MOST_MAGNITUDE:
            raise SettingError(f"rand_augment's magnitude must be from 0 to {MOST_MAGNITUDE}, but is {given[1]!r}")
        return rand_augment(whole("rand_augment's number of operations", given[0], 1), float(given[1]))

    def _mirror_pairs(self) -> list[tuple[int, int]]:
        if self.mirror_pairs is None:
            if self.mirror and self.keypoints:
                raise SettingError(
                    "a mirror swaps left and right, so with keypoints= it needs mirror_pairs=, such as "
                    "[(1, 2), (3, 4)]; give [] if no keypoints swap"
                )
            return []
        pairs = np.array(self.mirror_pairs, object)
        numbers = pairs.ravel().tolist()
        are_indices = all(is_whole(number) and number >= 0 for number in numbers)
        if numbers and (pairs.shape[1:] != (2,) or not are_indices or len(set(numbers)) < len(numbers)):
            raise SettingError(
                f"mirror_pairs must be pairs of keypoints' numbers, with none twice, not {self.mirror_pairs!r}"
            )
        return [(int(left), int(right)) for left, right in pairs]

    def _geometry(self) -> Geometry:
        one_of("crop", self.crop, (None, "center", "random", "padded", "random_resized"))
        if self.size is None and self.crop not in (None, "padded"):
            raise SettingError(f"crop={self.crop!r} needs a size")
        if self.resize is not None and self.size is not None and self.crop in (None, "random_resized"):
            raise SettingError("resize= comes before a crop of 'center', 'random' or 'padded'; otherwise size= resizes")
        if self.padding is not None and self.crop not in ("padded", "random"):
            raise SettingError(f"padding= goes with crop='padded', not crop={self.crop!r}")
        for name, bounds in (("area", self.area), ("aspect", self.aspect)):
            if _numbers(name, bounds).shape != (2,) or not 0 < bounds[0] <= bounds[1] or self.area[1] > 1:
                raise SettingError(f"{name} must be (least, most), above 0, and an area at most 1, not {bounds!r}")
        size, resize = _sides("size", self.size), _sides("resize", self.resize)
        padding = _DEFAULT_PADDING if self.crop == "padded" else 0
        if self.padding is not None:
            padding = whole("padding", self.padding, 0)
        if size and resize and (resize[0] + 2 * padding < size[0] or resize[1] + 2 * padding < size[1]):
            raise SettingError(f"resize={self.resize!r} leaves too little for a crop of size={self.size!r}")
        shorter = resize[0] if resize and np.ndim(self.resize) == 0 else resize  # type: ignore[arg-type]
        return Geometry(size, self.crop, shorter, padding, self.area, self.aspect)

    def _read_mean(self) -> np.ndarray:
        mean = _numbers("mean", self.mean).astype(np.float32)
        if self.mean_file is None:
            return mean.reshape(-1, *mean.shape[-2:]) if mean.ndim > 1 and mean.size > len(mean) else mean.reshape(-1)
        if mean.any():
            raise SettingError("Image takes mean= or mean_file=, but not both")
        return read_mean(self.mean_file)


def config_of(image: Image) -> ImageConfig:
    """Returns the settings of `image`, in the form in which its work uses them."""
    return image._config  # noqa: SLF001


def _channels_of(image: Any) -> int:
    if isinstance(image, bytes):
        with contextlib.suppress(DataError):  # the stream names a bad record when it gets there
            return read_header(image).channels if image_format(image) == "tiff" else 3
        return 3
    return np.shape(image)[0] if np.ndim(image) == 3 else 1


def _value_range(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    bounds = _numbers("value_range", value)
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise SettingError(f"value_range must be (black, white), with the lesser first, not {value!r}")
    return float(bounds[0]), float(bounds[1])


def _sides(name: str, value: Any) -> Size | None:
    if value is None:
        return None
    if np.shape(value) not in ((), (2,)):
        raise SettingError(f"{name} must be a side or (height, width), not {value!r}")
    height, width = (value, value) if np.ndim(value) == 0 else value
    return whole(name, height, 1), whole(name, width, 1)


def _numbers(name: str, value: Any) -> np.ndarray:
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "buif" or numbers.size == 0 or not np.isfinite(numbers).all():
        raise SettingError(f"{name} must be finite numbers, not {value!r}")
    return numbers.astype(np.float64)


def _as_floats(value: Any) -> Any:
    """Converts ints to floats, so that 1 and 1.0 are the same setting."""
    if isinstance(value, list):
        return [_as_floats(each) for each in value]
    return float(value) if isinstance(value, int) else value


def _encode_mean(mean: np.ndarray) -> dict[str, Any]:
    return {"shape": list(mean.shape), "float32": base64.b64encode(mean.astype("<f4").tobytes()).decode()}


def decode_mean(mean: Any) -> Any:
    """Decodes the mean of a preprocessing description: a mean image becomes an array, and numbers stay as is."""
    if not isinstance(mean, dict):
        return mean
    return np.frombuffer(base64.b64decode(mean["float32"]), "<f4").reshape(mean["shape"])
