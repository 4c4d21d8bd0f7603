"""Audio Flamingo 3, and the first Music Flamingo, which has its architecture."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import CHUNK_BORDERS, SILENCE

PLACEHOLDER = Difference(
    "placeholder kept",
    "llama.cpp keeps the <sound> token, which the embeddings should replace",
    affects=Affects.PROMPT,
    encoder="audio",
    source="tools/mtmd/mtmd.cpp:1469 (init_audio)",
)

AUDIO_FLAMINGO = Model(
    "Audio Flamingo 3",
    ["AudioFlamingo3ForConditionalGeneration"],
    ["audioflamingo3"],
    ["nvidia/audio-flamingo-3-hf"],
    differences=[SILENCE, CHUNK_BORDERS, PLACEHOLDER],
)
