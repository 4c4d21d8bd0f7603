"""Layouts that keep a model's processor and tokenizer outside the folder of its weights."""

import os
import re
from pathlib import Path

from vlmconv.sources.files import Files

_PIPELINE = "model_index.json"
_TRAINING_STEP = re.compile(r"checkpoint[-_]\w.*|(?:last|best|final)[-_]checkpoint|global_step_?[0-9]+")
#: The folders between a run's and its weights. ms-swift adds one for each start, such as `v0-20250101-120000`.
_WITHIN_RUN = re.compile(rf"{_TRAINING_STEP.pattern}|checkpoints|v[0-9]+-[0-9]{{8}}-[0-9]{{6}}")
_PIPELINE_PARTS = ("processor", "image_processor", "tokenizer")


def text_encoder(files: Files) -> Files | None:
    """The vision-language model of a diffusers pipeline, for whoever names the pipeline."""
    is_pipeline = files.has(_PIPELINE) and not files.has("config.json") and files.has("text_encoder/config.json")
    return files.within("text_encoder") if is_pipeline else None


def run_name(files: Files) -> str:
    """The folder's name, or for a `checkpoint-N` that of the run that saved it. A home folder's is the user's."""
    name = files.name
    if _TRAINING_STEP.fullmatch(name):
        while _WITHIN_RUN.fullmatch(files.name) and (parent := files.parent()):
            files, name = parent, parent.name
    return "model" if files.location == Path(os.path.realpath(os.path.expanduser("~"))).as_posix() else name


def neighbours(files: Files) -> list[Files]:
    """The other parts of its diffusers pipeline, or the output folder of the run that saved it."""
    if (parent := files.parent()) is None:
        return []
    if _TRAINING_STEP.fullmatch(files.name):
        return [parent]
    if not parent.holds(_PIPELINE):
        return []
    number = "".join(re.findall(r"_[0-9]+$", files.name))  # text_encoder_2 goes with tokenizer_2.
    parts = dict.fromkeys(f"{part}{ending}" for ending in (number, "") for part in _PIPELINE_PARTS)
    return [parent.within(part) for part in parts if parent.holds(part)]
