"""Higgs Audio v3 for transcription. The models of that name which generate speech are others."""

from vlmconv.core.declaration import Difference, Model

LAST_CHUNK = Difference(
    "last chunk",
    "llama.cpp pads a last chunk of under 4 s differently",
    "Add silence up to a multiple of 4 s.",
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:782 (mtmd_audio_preprocessor_higgs_audio::process)",
)

HIGGS_AUDIO = Model(
    "Higgs Audio v3", ["HiggsAudio3Model"], ["higgs_audio_3"], ["bosonai/higgs-audio-v3-stt"], differences=[LAST_CHUNK]
)
