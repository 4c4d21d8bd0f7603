"""Voxtral Realtime."""

from vlmconv.core.declaration import Model

VOXTRAL_REALTIME = Model(
    "Voxtral Realtime",
    ["VoxtralRealtimeForConditionalGeneration"],
    ["voxtral_realtime"],
    ["mistralai/Voxtral-Mini-4B-Realtime-2602"],
)
