"""The Whisper encoder, and Qwen's variants of it, which keep its blocks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Audio, depth
from vlmconv.conversion.names import Names
from vlmconv.core.tensor import Floats, Tensor, compute
from vlmconv.projectors.graphs.whisper import HOP, MAX_MEL_BINS, POSITIONS, WINDOW, MelGraph

#: What transformers' WhisperConfig takes for absent keys: the sizes of whisper-tiny.
WHISPER_DEFAULTS = {
    "d_model": 384,
    "encoder_attention_heads": 6,
    "encoder_layers": 4,
    "encoder_ffn_dim": 1536,
    "num_mel_bins": 80,
}
#: The sizes of whisper-large-v3, which the models built on it take.
LARGE_DEFAULTS = {
    "d_model": 1280,
    "encoder_attention_heads": 20,
    "encoder_layers": 32,
    "encoder_ffn_dim": 5120,
    "num_mel_bins": 128,
}

TEXT_TABLE = "embed_tokens.weight"

#: What a silence is, and how the runtime computes a spectrogram. No key changes it.
_SPECTROGRAM = {"sampling_rate": MelGraph.sample_rate, "n_fft": WINDOW, "hop_length": HOP, "padding_value": 0}


_BLOCK = {
    "self_attn_layer_norm": "ln1",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "final_layer_norm": "ln2",
    "fc1": "ffn_up",
    "fc2": "ffn_down",
}


def block_names(root: str) -> Names:
    return Names(f"{root}.layers.{{block}}", "a.blk.{block}", _BLOCK)


def whisper_names(root: str) -> Names:
    stem = {"conv1": "conv1d.1", "conv2": "conv1d.2", "embed_positions": "position_embd", "layer_norm": "post_ln"}
    return Names(root, "a", stem) | block_names(root)


class WhisperConverter(Converter[Audio]):
    encoder = "audio"
    tower_sections: ClassVar[Sequence[str]] = ("audio_config",)
    tower_defaults: ClassVar[Mapping[str, Any]] = LARGE_DEFAULTS

    def audio(self, **given: Any) -> Audio:
        """The tower's settings, under Whisper's names or transformers' usual ones."""
        tower = self.tower
        tower.require("activation_function", *GELUS)
        mel_bins = tower.integer("num_mel_bins", maximum=MAX_MEL_BINS)
        self.processor.require_each(_SPECTROGRAM)
        self.processor.require("feature_size", mel_bins, why=f"the encoder takes {mel_bins} mel bins")
        return Audio(
            width=tower.integer("d_model", "hidden_size"),
            heads=tower.integer("encoder_attention_heads", "num_attention_heads"),
            blocks=depth(tower, "encoder_layers", "num_hidden_layers"),
            ffn=tower.integer("encoder_ffn_dim", "intermediate_size"),
            eps=1e-5,
            mel_bins=mel_bins,
            **given,
        )

    def token_embeddings(self, tokens: Mapping[str, int]) -> list[Tensor]:
        """The text model's embeddings of these tokens, each with the id to take if no tokenizer file has it."""
        found = {token: self.job.checkpoint.token_id(token) for token in tokens}
        ids = [tokens[token] if number is None else number for token, number in found.items()]
        table = self.take(TEXT_TABLE)
        if table.shape[:1] <= (max(ids),):
            raise table.misfit(f"it must hold the tokens {ids[0]} and {ids[-1]}")
        if None in found.values():
            names = " and ".join(token.replace("\n", "the newline") for token in tokens)
            self.findings.note(f"no tokenizer file has {names}; took ids {' and '.join(map(str, ids))}")
        return [table.slice(row, row + 1).reshape(-1) for row in ids]

    def split_tensor(self, tensor: Tensor, targets: tuple[str, ...], hparams: Audio) -> Iterable[tuple[str, Tensor]]:
        """A convolution's bias is added as stored, so it needs an axis for each one that it is repeated along."""
        if targets[0].startswith(("a.conv1d.", "a.conv2d.")) and targets[0].endswith(".bias"):
            tensor = tensor.reshape(-1, 1) if "1d" in targets[0] else tensor.reshape(-1, 1, 1)
        return super().split_tensor(tensor, targets, hparams)


def sinusoids(width: int) -> Tensor:
    """The position table that Qwen's encoders compute instead of storing: in each row, sines and then cosines."""

    def table() -> Floats:
        rates = (10_000.0 ** -np.linspace(0, 1, width // 2)).astype(np.float32)
        angles = np.outer(np.arange(POSITIONS), rates.astype(np.float64))
        # A fixed grid hides the last digits, in which maths libraries differ.
        return np.asarray(np.round(np.hstack([np.sin(angles), np.cos(angles)]) * 2**18) / 2**18, np.float32)

    return compute(table, (POSITIONS, width // 2 * 2), "the sinusoidal position table")
