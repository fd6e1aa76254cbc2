"""Tell from its first bytes which program wrote a model file, and read it accordingly."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ffm_gpu.backends.base import Backend
from ffm_gpu.errors import ModelFileError, SettingError
from ffm_gpu.formats.model_file import Attachment, read_state
from ffm_gpu.formats.peers import (
    FormatError,
    is_libffm,
    is_xlearn,
    read_libffm_model,
    read_xlearn_model,
)
from ffm_gpu.state import State
from ffm_gpu.utils.atomic import PathLike

Writer = Literal["ffm_gpu", "libffm", "xLearn"]

_HEAD_BYTES = 64
_SAFETENSORS = re.compile(rb"....\0\0\0\0\{", re.DOTALL)  # a length below 2^32, then JSON
_REMEDY = "pass a binary model that ffm_gpu, libffm or xLearn wrote"
_MISTAKES = {
    rb"\Z": ("it is empty", _REMEDY),
    rb"\x1f\x8b|PK\x03\x04|BZh|\x28\xb5\x2f\xfd|\xfd7zXZ": ("it is compressed", "unpack it first"),
    rb"\x80[\x02-\x05]": ("it is a pickle, which could run code", "write the model with save"),
    rb"version https://git-lfs": ("it is a Git LFS pointer", "run git lfs pull"),
    rb"n \d+\s+m \d+": ("it is the text model of libffm 1.14 or older", _REMEDY),
    rb"bias: ": ("it is xLearn's text model", "pass the binary one, which -m names"),
    rb"(\S+\s+)?\d+:\d+:": ("it holds rows of libffm text", "check the order of the files"),
}


def detect_writer(path: PathLike) -> Writer:
    with Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not Path(path).is_file():
        raise _refuse(
            path, "model", FormatError("it is a pipe or a device", "copy it to a file first")
        )
    if _SAFETENSORS.match(head):
        return "ffm_gpu"
    if is_xlearn(head):
        return "xLearn"
    if is_libffm(head):
        return "libffm"
    errors = (FormatError(*words) for start, words in _MISTAKES.items() if re.match(start, head))
    raise _refuse(path, "model", next(errors, FormatError("its format is unknown", _REMEDY)))


def read_any_state(
    path: PathLike, backend: Backend, stated: Mapping[str, Any], only_scores: bool = False
) -> tuple[State, Attachment | None]:
    """Read a model file of ours, of libffm's or of xLearn's.

    `stated` gives settings that a peer's file lacks. They may not contradict a file.
    """
    writer = detect_writer(path)
    if writer == "ffm_gpu":
        state, attachment = read_state(path, backend, only_scores)
    else:
        read = read_libffm_model if writer == "libffm" else read_xlearn_model
        try:
            state, attachment = read(path, backend, stated), None
        except FormatError as error:
            raise _refuse(path, f"model of {writer}'s", error) from None
    for name, value in stated.items():
        if value != (recorded := getattr(state.settings, name)):
            raise SettingError(f"{path} records {name}={recorded!r}, not {value!r}; leave it out.")
    return state, attachment


def _refuse(path: PathLike, kind: str, error: FormatError) -> ModelFileError:
    return ModelFileError(f"{path} is not a whole {kind} ({error.cause}); {error.remedy}.")
