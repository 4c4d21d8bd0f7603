"""The base class of text architectures, and their registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.tensor import Shape, Tensor
from vlmconv.sources import Checkpoint
from vlmconv.text_models import rope
from vlmconv.text_models.hparams import (
    BLOCKS,
    CONTEXT,
    HEAD_DIM,
    HEADS,
    HIDDEN_SIZE,
    INTERMEDIATE_SIZE,
    KV_HEADS,
    ROTARY_DIM,
    Hparams,
)

#: LLAMA_MAX_LAYERS
MAX_BLOCKS = 512


@dataclass(frozen=True)
class Maybe:
    """The shape of a tensor that may be absent."""

    shape: Shape


#: By GGUF name. A name without a dot stands for that module's weight; a dot at the end says that nothing follows.
Shapes = dict[str, Shape | Maybe]


class TextConverter:
    """Turns a checkpoint's text model into GGUF keys and lazy tensors. It reads no weights and writes nothing.

    The hooks describe a dense transformer, and run in the order in which they stand here. The shapes are those of
    `load_arch_tensors` in llama.cpp's `src/models/ARCHITECTURE.cpp`.
    """

    #: `general.architecture`
    architecture: ClassVar[str]
    #: `@register` sets these: the values of the text config's `model_type`, without `_text`.
    model_types: ClassVar[tuple[str, ...]] = ()
    names: Names
    #: The endings of stored names, by those that transformers gives the tensors in memory, and so PEFT in an adapter.
    renamed_on_loading: ClassVar[Mapping[str, str]] = {}
    #: What the model's code takes for absent settings.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: Settings that llama.cpp has no key for, with the one value that it computes.
    fixed: ClassVar[Mapping[str, object]] = {"hidden_act": "silu"}
    #: The modules of a block whose bias llama.cpp adds.
    biases: ClassVar[tuple[str, ...]] = ("attn_q", "attn_k", "attn_v")
    #: The matrices of a block for which a test shows that llama.cpp applies a LoRA GGUF. It loads one for any matrix,
    #: and ignores it where its graph does not look for one, as for Gemma 4's `per_layer_model_proj`.
    lora_targets: ClassVar[tuple[str, ...]] = (
        "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down",
    )  # fmt: skip
    #: The table only places a LoRA's factors, and the model itself takes llama.cpp's converter.
    lora_only: ClassVar[bool] = False
    #: Whether llama.cpp divides the rotary frequencies by a tensor, which Llama 3's scaling needs.
    reads_rope_freqs: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, model: Config, text: Config) -> None:
        self.checkpoint = checkpoint
        #: The whole model's settings, and the text model's.
        self.model, self.config = model, text.with_defaults(self.defaults)
        self.findings = text.reading.findings

    @classmethod
    def accepts(cls, model: Config, text: Config) -> bool:
        """Whether this class takes a checkpoint with one of its model types. The last registered is asked first."""
        return True

    def hparams(self, config: Config) -> Hparams:
        config.require_each(self.fixed)
        config.require("is_causal", True)
        width, heads = config.integer("hidden_size", "dim"), config.integer("num_attention_heads", "n_heads")
        head = self.integer_or(width // heads, "head_dim")
        hparams = Hparams(
            {
                BLOCKS: config.integer("num_hidden_layers", "n_layers", maximum=MAX_BLOCKS),
                CONTEXT: config.integer("max_position_embeddings"),
                HIDDEN_SIZE: width,
                INTERMEDIATE_SIZE: self.intermediate_size(config),
                HEADS: heads,
                KV_HEADS: self.integer_or(heads, "num_key_value_heads", "n_kv_heads"),
                HEAD_DIM: head,
                "attention.value_length": head,
                "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", "norm_eps"),
            }
        )
        hparams.update(self.rope_keys(config, head))
        return hparams

    def intermediate_size(self, config: Config) -> int:
        return config.integer("intermediate_size", "hidden_dim")

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        rope.parameters(config).require("partial_rotary_factor", 1)
        config.require("partial_rotary_factor", 1)
        return {ROTARY_DIM: head, **rope.keys(config, llama3=self.reads_rope_freqs)}

    def rename_tensor(self, name: str, hparams: Hparams) -> str | None:
        """The name under which `names` knows a tensor, or None to leave the tensor out."""
        return name

    def finish(self, tensors: dict[str, Tensor], hparams: Hparams) -> None:
        """Add or change tensors, by GGUF name. Any of them may be absent, which is reported afterwards."""

    def token_count(self, hparams: Hparams, rows: int) -> int:
        """The vocabulary's size, from the rows of the token embeddings."""
        return rows

    def shapes(self, hparams: Hparams, tokens: int) -> Shapes:
        """Of the tensors outside the blocks."""
        width = hparams[HIDDEN_SIZE]
        return {"token_embd": (tokens, width), "output_norm": (width,), "output": Maybe((tokens, width))}

    def block_shapes(self, hparams: Hparams, block: int) -> Shapes:
        norms: Shapes = dict.fromkeys(("attn_norm", "ffn_norm"), (hparams[HIDDEN_SIZE],))
        return norms | self.attention_shapes(hparams, block) | self.mlp_shapes(hparams, block)

    def attention_shapes(self, hparams: Hparams, block: int) -> Shapes:
        width, head = hparams[HIDDEN_SIZE], self.head_dim(hparams, block)
        queries, keys = hparams.at(HEADS, block) * head, hparams.at(KV_HEADS, block) * head
        return {
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_output": (width, queries),
        }

    def mlp_shapes(self, hparams: Hparams, block: int) -> Shapes:
        width, inner = hparams[HIDDEN_SIZE], hparams.at(INTERMEDIATE_SIZE, block)
        return {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}

    def head_dim(self, hparams: Hparams, block: int) -> int:
        return int(hparams[HEAD_DIM])

    # Helpers for hooks.

    def integer_or(self, derived: int, *keys: str) -> int:
        """A setting that the model's code derives from others if it is absent and has no default."""
        return self.config.integer(*keys) if self.config.has(*keys) or keys[0] in self.defaults else derived

    def head_norm_shapes(self, hparams: Hparams, block: int) -> Shapes:
        return dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim(hparams, block),))

    def layers_of_type(self, kind: str, other: str, blocks: int, absent: Callable[[int], bool]) -> list[bool]:
        """Which blocks `layer_types` calls `kind`."""
        stated = self.config.get("layer_types")
        if isinstance(stated, list) and len(stated) == blocks and all(each in (kind, other) for each in stated):
            return [each == kind for each in stated]
        if stated is not None:
            self.config.refuse("layer_types", f"must say {kind} or {other} for each of the {blocks} layers")
        return [absent(block) for block in range(blocks)]

    def end_context_at_window(self, hparams: Hparams) -> None:
        """For an architecture in which llama.cpp has no sliding window: within the window, the two are the same."""
        if self.config.has("sliding_window") and (window := self.config.integer("sliding_window")) < hparams[CONTEXT]:
            hparams[CONTEXT] = window
            self.findings.note(
                f"llama.cpp's {self.architecture} has no sliding window, so the context length is the window's {window}"
            )


CONVERTERS: list[type[TextConverter]] = []
C = TypeVar("C", bound=type[TextConverter])


def register(*model_types: str) -> Callable[[C], C]:
    def add(cls: C) -> C:
        cls.model_types = model_types
        CONVERTERS.insert(0, cls)
        return cls

    return add
