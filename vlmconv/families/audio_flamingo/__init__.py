"""Audio Flamingo 3, and the first Music Flamingo, which has its architecture."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import CHUNK_BORDERS, SILENCE

PLACEHOLDER = Difference(
    "placeholder kept",
    "llama.cpp puts the token <sound> before a sound's rows, where the model's rows take that token's place",
    affects=Affects.PROMPT,
    encoder="audio",
)

AUDIO_FLAMINGO = Model(
    "Audio Flamingo 3",
    ["AudioFlamingo3ForConditionalGeneration"],
    ["audioflamingo3"],
    ["nvidia/audio-flamingo-3-hf"],
    differences=[SILENCE, CHUNK_BORDERS, PLACEHOLDER],
)
