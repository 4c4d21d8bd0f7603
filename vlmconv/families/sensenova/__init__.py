"""SenseNova-U1, whose text model takes patches without a tower before it."""

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp allows an image 16 to 4096 tokens, whatever the config says",
    "Set --image-min-tokens and --image-max-tokens.",
    source="tools/mtmd/mtmd-model.cpp:708 (load_hparams)",
)

SENSENOVA = Model(
    "SenseNova-U1",
    ["NEOChatModel", "NEOVisionModel"],
    ["neo_chat"],
    ["sensenova/SenseNova-U1.5-8B-MoT"],
    differences=[LETTERBOXING, TOKEN_LIMITS],
)
