"""An architecture's own GGUF keys. Row orders and shapes follow from them alone, as they do in llama.cpp."""

from typing import Any

BLOCKS = "block_count"
CONTEXT = "context_length"
HIDDEN_SIZE = "embedding_length"
INTERMEDIATE_SIZE = "feed_forward_length"
HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
HEAD_DIM = "attention.key_length"
ROTARY_DIM = "rope.dimension_count"
SECTIONS = "rope.dimension_sections"
SLIDING = "attention.sliding_window_pattern"
EXPERTS = "expert_count"
EXPERT_SIZE = "expert_feed_forward_length"


class Hparams(dict[str, Any]):
    """Plain values by key, without the architecture's prefix: from a config, or from a GGUF that gets a LoRA."""

    def at(self, key: str, block: int) -> Any:
        """The value of a key that may be given once or for each block."""
        value = self[key]
        return value[block] if isinstance(value, list | tuple) else value
