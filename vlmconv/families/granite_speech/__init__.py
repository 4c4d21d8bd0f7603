"""Granite Speech, and Granite Speech Plus, whose projector also reads earlier blocks."""

from vlmconv.core.declaration import Model

GRANITE_SPEECH = Model(
    "Granite Speech",
    ["GraniteSpeechForConditionalGeneration", "GraniteSpeechPlusForConditionalGeneration"],
    ["granite_speech", "granite_speech_plus"],
    ["ibm-granite/granite-speech-3.3-2b", "ibm-granite/granite-speech-4.1-2b-plus"],
)
