"""Nemotron 3.5 Transcribe."""

from vlmconv.core.declaration import Affects, Difference, Model

SPEAKER_ACTIVITY = Difference(
    "speaker activity",
    "llama.cpp may find other speakers active where the model is undecided, or in a last token that the audio "
    "fills exactly",
    affects=Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/models/nemotron-transcribe.cpp:130 (mtmd_graph_nemotron_transcribe::build)",
)

TRANSCRIBE = Model(
    "Nemotron Transcribe",
    ["Nemotron3_5TranscribeForConditionalGeneration"],
    examples=["nvidia/NVIDIA-Nemotron-3.5-Transcribe-30B-A4B"],
    differences=[SPEAKER_ACTIVITY],
)
