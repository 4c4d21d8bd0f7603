"""VibeVoice ASR."""

from vlmconv.core.declaration import Affects, Difference, Model

QUIET_AUDIO = Difference(
    "quiet sound",
    "llama.cpp amplifies by at most 25 dB; the processor brings any audio to -25 dB",
    "Amplify audio below -50 dB first.",
    Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:2257 (mtmd_audio_vibevoice_gain)",
)

VIBEVOICE_ASR = Model(
    "VibeVoice ASR",
    ["VibeVoiceAsrForConditionalGeneration"],
    ["vibevoice_asr"],
    ["microsoft/VibeVoice-ASR-HF"],
    differences=[QUIET_AUDIO],
)
