"""D1-Omni, Liquid AI's decision model for text, images and audio."""

from vlmconv.core.declaration import Model

D1_OMNI = Model("D1-Omni", ["D1OmniModel"], ["d1_omni"], ["LiquidAI/d1-omni-600M"])
