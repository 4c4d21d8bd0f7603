"""Higgs Audio v3 for transcription. The models of that name which generate speech are others."""

from vlmconv.declaration import Difference, Model

LAST_CHUNK = Difference(
    "last chunk",
    "llama.cpp ends a last chunk of less than 4 s otherwise than the model's code pads it, which moves its rows",
    "Add silence up to a multiple of 4 s.",
    encoder="audio",
)

HIGGS_AUDIO = Model(
    "Higgs Audio v3", ["HiggsAudio3Model"], ["higgs_audio_3"], ["bosonai/higgs-audio-v3-stt"], differences=[LAST_CHUNK]
)
