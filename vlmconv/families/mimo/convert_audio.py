"""The encoder of the audio tokenizer, which is a checkpoint of its own in a folder, and what embeds its codes."""

from functools import cached_property

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Audio, depth
from vlmconv.conversion.names import Bare, Changed, Drop, Names, Table
from vlmconv.core.config import Config, Document
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, concat
from vlmconv.families.mimo import MIMO
from vlmconv.families.shared.towers.qwen import GATED_FFN
from vlmconv.families.shared.towers.whisper import block_names
from vlmconv.projectors.graphs.mimo import BAND, FULL, HOP, SKIPPING_BLOCK, MimoAudio

_FOLDER = "audio_tokenizer"
_TOKENIZER_FIXED = {
    "sampling_rate": MimoAudio.sample_rate,
    "nfft": 4 * HOP,
    "window_size": 4 * HOP,
    "hop_length": HOP,
    "fmin": 0,
    "stride_size": 2,
    "avg_pooler": 2,
    "encoder_causal": True,
    "encoder_skip_layer_id": SKIPPING_BLOCK,
    "rope_theta": 10_000,
    "ln_type": "LayerNorm",
}
_LOCAL_FIXED = {"rope_theta": 640_000, "partial_rotary_factor": 1, "input_full_attention": True}

_TOKENIZER: Table = {
    **{f"conv{index}.weight": Bare(f"conv1d.{index}.weight") for index in (1, 2)},
    **{f"conv{n}.bias": Bare(Changed(f"conv1d.{n}.bias", lambda bias, _: bias.reshape(-1, 1))) for n in (1, 2)},
    "layer_norm": "post_ln",
    "down_sample_layer.0": "downsample.conv",
    "down_sample_norm": "downsample.norm",
    "quantizer.vq.layers.{book}._codebook.embed": Bare("rvq.codebook.{book}"),
    "quantizer.vq.layers.{book}._codebook": Drop(),  # The rest serves training.
}
_LOCAL_BLOCK = {
    "input_layernorm": "ln1",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    "self_attn.o_proj": "attn_out",
    "post_attention_layernorm": "ln2",
    **GATED_FFN,
}
_EMBEDDING: Table = {
    "speech_embeddings.{book}.weight": Bare("code_embd.{book}"),
    "audio_encoder.input_local_transformer.embed_tokens": Drop(),
    "audio_encoder.input_local_transformer.norm": "local_norm",
    "audio_encoder.projection.mlp.0": "mlp.1",
    "audio_encoder.projection.mlp.2": "mlp.2",
}


@register(MIMO)
class MimoAudioTokenizer(Converter[Audio]):
    projector = "mimo_audio"
    encoder = "audio"
    layouts = "Xiaomi"
    has_reference = False
    tower_sections = ("audio_config",)
    names = (
        Names("encoder", "a", _TOKENIZER)
        | block_names("encoder")
        | Names("", "mm.a", _EMBEDDING)
        | Names("audio_encoder.input_local_transformer.layers.{local}", "mm.a.local_blk.{local}", _LOCAL_BLOCK)
    )
    required_section = "audio_config"

    def tower_source(self, config: Config) -> str:
        return _FOLDER

    @cached_property
    def tokenizer(self) -> Config:
        base = self.job.checkpoint.base
        if base is None or "encoder_layers" not in base.config().data:
            raise SourceError(f"--base must name the model's {_FOLDER} folder. For images alone, use --only vision")
        return Config(Document(f"{_FOLDER}/config.json", base.config().data), self.job.reading)

    @cached_property
    def codebook_sizes(self) -> list[int]:
        books = range(self.tower.integer("audio_channels", maximum=1024))
        return [self.take(*self.names.sources(f"a.rvq.codebook.{book}")).shape[0] for book in books]

    def hparams(self, config: Config) -> Audio:
        tokenizer, local = self.tokenizer, self.tower
        width, heads = tokenizer.integer("d_model"), tokenizer.integer("encoder_attention_heads")
        for section, fixed in ((tokenizer, _TOKENIZER_FIXED), (local, _LOCAL_FIXED)):
            section.require_each(fixed)
        tokenizer.require("activation_function", *GELUS)
        if not self.job.reading.incomplete:
            local.require(
                "input_local_attn_heads", heads, why=f"llama.cpp takes the tokenizer's {heads} heads here too"
            )
        blocks = depth(tokenizer, "encoder_layers")
        windowed = tokenizer.switch("hybrid_attention", False)
        period = tokenizer.integer("swa_per_block", default=2) if windowed else 0
        window = next(iter(tokenizer.integers("encoder_attn_window_size", default=(-1,))), -1)
        modes = [FULL if window < 0 or (period and (at + 1) % period == 0) else BAND for at in range(blocks)]
        return Audio(
            width=width,
            heads=heads,
            blocks=blocks,
            ffn=tokenizer.integer("encoder_ffn_dim"),
            eps=1e-5,
            mel_bins=tokenizer.integer("n_mels"),
            output_width=local.integer("out_hidden_size"),
            keys={
                "rvq.num_quantizers": len(self.codebook_sizes),
                "rvq.codebook_size": self.codebook_sizes,
                "wa_pattern_mode": modes,
                "window_size": max(window, 1),
                "local_block_count": depth(local, "input_local_layers"),
                "local_group_size": local.integer("group_size"),
            },
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        """The runtime has one tensor for all codebooks, and one for all their embeddings."""
        for name in ("a.rvq.codebook", "mm.a.code_embd"):
            tables = [tensors[f"{name}.{book}"] for book in range(len(self.codebook_sizes))]
            longest = max(table.shape[0] for table in tables)
            stacked = concat([table.pad_first(longest) for table in tables], tables[0].origin)
            tensors[f"{name}.weight"] = stacked.reshape(len(tables), longest, -1)
            for book in range(len(tables)):
                del tensors[f"{name}.{book}"]
