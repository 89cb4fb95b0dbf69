"""Finds and reads a published model's files, in a folder or on Hugging Face. Nothing in them is run or unpickled."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError, SettingError
from flowlayers.model import model_file

WEIGHTS = "model.safetensors"


class Repository:
    """The files under `name`, which is a folder if there is one, and otherwise `owner/model` on Hugging Face."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not name:
            raise SettingError(f"name must be a Hugging Face name or a folder, but is {name!r}")
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        self.folder = path if os.path.isdir(path) else None
        if os.path.isfile(path):
            raise ModelFileError(
                f"{name}: is a file; give the folder that holds config.json and {WEIGHTS}, or open a saved model or an "
                "ONNX file with fl.load"
            )
        if self.folder is None and not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)):
            raise ModelFileError(f"{name}: is neither a folder nor a Hugging Face name, such as timm/resnet50.a1_in1k")

    def settings(self, file: str) -> dict[str, Any] | None:
        """Returns the object in a JSON file, or None if the model has no such file."""
        if (path := self._find(file)) is None:
            return None
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelFileError(f"{path}: cannot be read as JSON: {error}") from error
        if not isinstance(found, dict):
            raise ModelFileError(f"{path}: must hold a JSON object, but holds a {type(found).__name__}")
        return found

    def tensors(self) -> dict[str, np.ndarray]:
        """Returns the weights as float32, without PyTorch's counts of batches."""
        if (path := self._find(WEIGHTS)) is None:
            raise ModelFileError(
                f"{self.name}: has no {WEIGHTS}. Weights in several files are not read, nor is a pickle such as "
                "pytorch_model.bin, which can run code; save them beside config.json with "
                f'safetensors.torch.save_model(model, "{WEIGHTS}"), and give that folder'
            )
        found = model_file.read(path)[0].items()
        return {name: np.asarray(x, np.float32) for name, x in found if not name.endswith("num_batches_tracked")}

    def _find(self, file: str) -> Path | None:
        if self.folder is None:
            return download(self.name, file)
        return self.folder / file if os.path.lexists(self.folder / file) else None


def download(name: str, file: str) -> Path | None:
    """Returns a file's path in Hugging Face's cache, which it fills if need be, or None if the model lacks the file."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError as error:
        cause, problem = error, "it is not in the cache, and Hugging Face cannot be reached or refuses it"
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        cause, problem = error, "the model is gated; accept its terms on Hugging Face, and set HF_TOKEN"
    except errors.RepositoryNotFoundError as error:
        cause, problem = (
            error,
            "there is no such folder, and no such model on Hugging Face; a private one needs HF_TOKEN",
        )
    except Exception as error:  # The client's other errors are those of its HTTP library, which differs by version.
        cause, problem = error, f"{type(error).__name__}: {' '.join(str(error).split())}"
    raise ModelFileError(f"{name}: cannot fetch {file}: {problem}") from cause
