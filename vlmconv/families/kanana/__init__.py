"""Kanana-1.5-V."""

from vlmconv.core.declaration import Model

KANANA_V = Model(
    "Kanana-V", ["KananaVForConditionalGeneration"], ["kanana-1.5-v"], ["kakaocorp/kanana-1.5-v-3b-instruct"]
)
