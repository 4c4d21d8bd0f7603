"""VibeVoice ASR."""

from vlmconv.declaration import Affects, Difference, Model

QUIET_SOUND = Difference(
    "quiet sound",
    "llama.cpp amplifies a sound by at most 25 dB, where the model's processor brings any sound to -25 dB",
    "Amplify a sound that is below -50 dB first.",
    Affects.RARE_INPUTS,
    encoder="audio",
)

VIBEVOICE_ASR = Model(
    "VibeVoice ASR",
    ["VibeVoiceAsrForConditionalGeneration"],
    ["vibevoice_asr"],
    ["microsoft/VibeVoice-ASR-HF"],
    differences=[QUIET_SOUND],
)
