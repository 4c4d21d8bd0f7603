"""Nemotron 3.5 Transcribe."""

from vlmconv.declaration import Affects, Difference, Model

SPEAKER_ACTIVITY = Difference(
    "speaker activity",
    "llama.cpp may count other speakers as active where the model is undecided, and in the last token of a sound that "
    "fills it exactly, after which transformers reads a token of padding",
    affects=Affects.RARE_INPUTS,
    encoder="audio",
)

TRANSCRIBE = Model(
    "Nemotron Transcribe",
    ["Nemotron3_5TranscribeForConditionalGeneration"],
    examples=["nvidia/NVIDIA-Nemotron-3.5-Transcribe-30B-A4B"],
    differences=[SPEAKER_ACTIVITY],
)
