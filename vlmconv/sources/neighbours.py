"""Layouts that keep a model's processor and tokenizer outside the folder of its weights."""

import re

from vlmconv.sources.files import Files

_PIPELINE = "model_index.json"
_TRAINING_STEP = re.compile(r"checkpoint[-_]\w.*|(?:last|best|final)[-_]checkpoint|global_step_?[0-9]+")
_PIPELINE_PARTS = ("processor", "image_processor", "tokenizer")


def text_encoder(files: Files) -> Files | None:
    """The vision-language model of a diffusers pipeline, for whoever names the pipeline."""
    is_pipeline = files.has(_PIPELINE) and not files.has("config.json") and files.has("text_encoder/config.json")
    return files.within("text_encoder") if is_pipeline else None


def run_name(files: Files) -> str:
    """The folder's name, or for a `checkpoint-N` that of the run that saved it."""
    parent = files.parent() if _TRAINING_STEP.fullmatch(files.name) else None
    if parent is not None and parent.name == "checkpoints":
        parent = parent.parent() or parent
    return files.name if parent is None else run_name(parent)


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
