"""MiMo-V2.5, which takes images and sound. Its kin for text alone have the same name."""

from vlmconv.declaration import Affects, Difference, Model

EARLY_SKIP = Difference(
    "early skip",
    "llama.cpp takes the sound tokenizer's skip connection from the middle of the third block, where vLLM takes it "
    "from the end, which changes many of a sound's codes",
    affects=Affects.EVERY_INPUT,
    encoder="audio",
)
LAST_CODES = Difference(
    "end of a sound",
    "llama.cpp drops up to 20 ms at the end of a sound and fills its last row with zeros, where the model repeats the "
    "last code",
    encoder="audio",
)
LONG_SOUND = Difference(
    "long sound",
    "llama.cpp turns a whole sound into codes at once, where the model starts anew after each 60 s",
    "Give it in pieces of at most 60 s.",
    Affects.RARE_INPUTS,
    encoder="audio",
)

MIMO = Model(
    "MiMo-V2",
    ["MiMoV2ForCausalLM"],
    ["mimo_v2"],
    ["XiaomiMiMo/MiMo-V2.5"],
    differences=[EARLY_SKIP, LAST_CODES, LONG_SOUND],
)
