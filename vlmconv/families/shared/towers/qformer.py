"""BLIP-2's Q-Former, as IBM's models hold it."""

from vlmconv.conversion.names import Table

_ATTENTION = {
    "attention.query": "q",
    "attention.key": "k",
    "attention.value": "v",
    "output.dense": "out",
    "output.LayerNorm": "norm",
}
QFORMER_LAYER: Table = {
    **{f"attention.{source}": f"self_attn_{target}" for source, target in _ATTENTION.items()},
    **{f"crossattention.{source}": f"cross_attn_{target}" for source, target in _ATTENTION.items()},
    "intermediate_query.dense": "ffn_up",
    "output_query.dense": "ffn_down",
    "output_query.LayerNorm": "ffn_norm",
}
