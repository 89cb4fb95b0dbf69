"""The model file: safetensors, with the graph, the preprocessing and a checksum as versioned JSON in its metadata."""

from __future__ import annotations

import json
import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from flowlayers.errors import ModelFileError
from flowlayers.files import read_bytes, write_bytes

VERSION = 1
KEY = "flowlayers"
MODEL_FILE, CHECKPOINTS = "model.safetensors", "checkpoints"
"""The names of the final model and of the folder of checkpoints, in a run's folder."""
CHECKPOINT_PREFIX = "checkpoint:"
"""The tensors whose names start with this hold a run's state, not parameters."""
MAX_HEADER_DEPTH = 32
"""The most levels of lists and objects in a header."""

_READABLE = {"BF16", "F16", "F32", "F64", "BOOL", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))}
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""The number that torch.save pickled first, before it wrote zip archives."""
_log = logging.getLogger("flowlayers")


class NewerFormat(ModelFileError):
    """The file is intact, but was written by a later release."""


def write(path: Path, tensors: Mapping[str, np.ndarray], header: dict[str, Any]) -> None:
    """Writes the file atomically, so a failure leaves an older one as it was."""
    write_bytes(path, encode(tensors, header))


def encode(tensors: Mapping[str, np.ndarray], header: dict[str, Any]) -> bytes:
    dense = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    return safetensors.numpy.save(dense, {KEY: encode_header(dense, header)})


def encode_header(tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> str:
    """Returns the header as JSON, with the format's version and the checksum added."""
    as_read = json.loads(json.dumps(header))
    return json.dumps({"version": VERSION, **as_read, "checksum": _checksum(tensors, as_read)})


def decode_header(path: Path, text: Any) -> dict[str, Any]:
    too_deep = ModelFileError(f"{path}: its header is nested more than {MAX_HEADER_DEPTH} levels deep")
    try:
        header = dict(json.loads(text))
    except RecursionError:
        raise too_deep from None
    except (ValueError, TypeError) as error:
        raise ModelFileError(f"{path}: its header is damaged: {error}") from error
    level: list[Any] = [header]
    for _ in range(MAX_HEADER_DEPTH):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inside if isinstance(item, list | dict)]
    if level:
        raise too_deep
    check_version(path, header, VERSION)
    return header


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    """Returns the tensors of any safetensors file, or of the model in a run's folder, and our header if it has one."""
    tensors, header = read_unverified(path)
    verify(path, tensors, header)
    return tensors, header


def read_unverified(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    """Does what `read` does, but leaves it to the caller to `verify` the checksum."""
    path = path / MODEL_FILE if path.is_dir() else path
    is_final_model = path.name == MODEL_FILE
    if not path.is_file():
        latest = checkpoints_in(path.parent) if is_final_model else []
        hint = f"; the run has not ended, so resume it, or name its checkpoint {latest[0]}" if latest else ""
        raise ModelFileError(f"{path}: no such file{hint}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118  It is not a dict.
            if odd := [name for name, kind in types.items() if kind not in _READABLE]:
                raise ModelFileError(f"{path}: {odd[0]} is {types[odd[0]]}, which is not read; convert it to F32")
            widened = _read_bfloat16(path) if "BF16" in types.values() else {}
            tensors = {name: widened[name] if name in widened else file.get_tensor(name) for name in types}
            text = (file.metadata() or {}).get(KEY)
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        refuse_other_formats(path)
        raise ModelFileError(f"{path}: cannot be read as a safetensors file: {error}") from error
    if text is None:
        return tensors, None
    header = decode_header(path, text)
    if {"BF16", "F16"}.intersection(types.values()) and header.pop("checksum", None) is not None:
        _log.warning(f"{path} has been converted to half precision, so its checksum no longer applies")
    step = header.get("step")
    if is_final_model and isinstance(step, int) and (newer := superseding_checkpoint(path.parent, step)):
        _log.warning(f"{path} is of step {step}; the run has since gone on to {newer}")
    return tensors, header


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08}.safetensors"


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """Returns the numbered checkpoints of the run in `folder`, newest first."""
    numbered = (path for path in folder.glob(f"{CHECKPOINTS}/*") if re.fullmatch(r"step-\d+\.safetensors", path.name))
    return sorted(numbered, key=_step_of, reverse=True)


def superseding_checkpoint(folder: Path, step: int, logged_step: int = 0) -> Path | None:
    """Returns the newest checkpoint if the run in `folder` has gone past its final model, which is of `step`.

    That happens when a finished run is resumed for more steps: its model is replaced only when it ends again.
    `logged_step` is the last step in the run's metrics, if the caller has read them.
    """
    checkpoints = checkpoints_in(folder)
    if checkpoints and max(_step_of(checkpoints[0]), logged_step) > step:
        return checkpoints[0]
    return None


def verify(path: object, tensors: Mapping[str, np.ndarray], header: Mapping[str, Any] | None) -> None:
    """Checks the checksum, if there is one. Other programs' files and our first release's have none."""
    if header and "checksum" in header and header["checksum"] != _checksum(tensors, header):
        raise ModelFileError(f"{path}: its contents do not match their checksum; it was damaged or edited after saving")


def check_version(path: Path, header: Mapping[str, Any], known: int) -> None:
    if header.get("version") != known:
        raise NewerFormat(f"{path}: has format version {header.get('version')}, not {known}; upgrade flowlayers")


def refuse_other_formats(path: Path) -> None:
    """Raises a helpful error for the formats that users often give as weights, but that we do not read."""
    head = read_bytes(path, 512)
    is_zip = head.startswith(b"PK\x03\x04")
    if (is_zip and b"data.pkl" in head) or _OLD_TORCH_MAGIC in head[:32]:
        raise ModelFileError(
            f"{path}: is a pickle from PyTorch's torch.save, and is not read, since a pickle can run code; convert it "
            f'with safetensors.torch.save_file(torch.load("{path}", weights_only=True), "weights.safetensors")'
        )
    if is_zip:
        raise ModelFileError(f"{path}: is a zip archive, such as a .npz or .keras file; save its arrays as safetensors")
    if head.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path}: is a Git LFS pointer and not the file itself; fetch that with git lfs pull")


def _read_bfloat16(path: Path) -> dict[str, np.ndarray]:
    """Returns the BF16 tensors as float32. NumPy has no bfloat16, but one is the upper half of a float32."""
    return {
        name: (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4").reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(path.read_bytes())
        if tensor["dtype"] == "BF16"
    }


def _checksum(tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> int:
    covered = {key: value for key, value in header.items() if key not in ("version", "checksum")}
    total = zlib.crc32(json.dumps(covered, sort_keys=True).encode())
    for name, values in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {values.dtype} {values.shape}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return total
