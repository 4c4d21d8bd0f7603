"""The text model of a checkpoint as a GGUF: a converter for each architecture, vocabularies, and llama.cpp's mixes."""

from vlmconv.text_models.choosing import architecture_of, architectures_for
from vlmconv.text_models.mapping import draft_text_model, plan_text_model, text_tensors
from vlmconv.text_models.mixes import TEXT_TYPES
from vlmconv.text_models.plan import TextDraft, TextPlan
from vlmconv.text_models.vocabularies import Vocabulary, read_vocabulary

__all__ = [
    "TEXT_TYPES",
    "TextDraft",
    "TextPlan",
    "Vocabulary",
    "architecture_of",
    "architectures_for",
    "draft_text_model",
    "plan_text_model",
    "read_vocabulary",
    "text_tensors",
]
