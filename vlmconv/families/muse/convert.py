"""Muse Glimmer and Muse Spark. The weightless norm that ends each encoder is part of llama.cpp's text model."""

from math import prod

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Audio, Vision, depth, text_width
from vlmconv.conversion.names import Changed, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute
from vlmconv.families.muse import GLIMMER, SPARK, TOKEN_LIMIT
from vlmconv.families.shared.towers.perception import halved_attention
from vlmconv.families.shared.towers.pixel_limits import limit_keys, require_cells
from vlmconv.families.shared.towers.qwen import require_rotary, require_table
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS
from vlmconv.projectors.graphs.header import MAX_BLOCKS
from vlmconv.projectors.graphs.muse import MOST_TOKENS, MuseAudio

TOWER_DEFAULTS = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 50,
    "num_attention_heads": 16,
    "patch_size": 14,
    "pos_emb_height": 32,
    "pos_emb_width": 32,
}
AUDIO_DEFAULTS = {
    "patch_sizes": (16, 6, 5, 4),
    "hidden_sizes": (256, 512, 1024, 2048),
    "depths": (2, 2, 2, 2),
    "mlp_ratio": 4.0,
    "conv_kernel_size": 7,
    "rms_norm_eps": 1e-6,
}


def _one_frame(matrix: Tensor, vision: Vision) -> Tensor:
    """The model gets an image as two equal frames, so the kernels of the two add up."""
    shape = (vision.width, 3, vision.patch_size, vision.patch_size)
    frames = matrix.reshape(shape[0], 2, *shape[1:])
    return compute(lambda values: values[:, 0] + values[:, 1], shape, f"{matrix.origin} summed", frames)


class _Vision(Converter[Vision]):
    projector = "muse-glimmer"
    resample = 1
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = SIGLIP_PIXELS | {"max_image_tokens": MOST_TOKENS}
    names = (
        Names("vision_tower", "v", {
            "patch_embedder.patch_embedding": Changed("patch_embd", _one_frame),
            "patch_embedder.position_embedding_table": "position_embd", "ln_pre": "pre_ln", "ln_post": "post_ln",
        })
        | Names("vision_tower.layers.{block}", "v.blk.{block}", {
            **halved_attention("attn"), "attn.proj": "attn_out",
            "norm1": "ln1", "norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
        })
        | Names("", "mm", {"vision_adapter.fc1": "0", "vision_adapter.fc2": "1", "vision_projection": "2"})
    )  # fmt: skip
    required_section = "vision_config"

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        patch, side, blocks = (
            tower.side("patch_size"),
            tower.integer("pos_emb_height"),
            depth(tower, "num_hidden_layers"),
        )
        require_rotary(tower)
        require_cells(processor, patch)
        tower.require("merge_size", 2)
        tower.require("patch_temporal", 2)
        tower.require("hidden_act", *GELUS)
        config.require("projector_hidden_act", *GELUS)
        tower.require("layer_norm_eps", 1e-5, why="llama.cpp takes the blocks' 1e-05 for all norms")
        kinds = ["window_attention" if n % 4 and n < blocks else "full_attention" for n in range(1, blocks + 1)]
        tower.require("layer_types", kinds, why="llama.cpp has windows in all blocks but each fourth and the last")
        cell = (2 * patch) ** 2
        most = processor.integer("max_image_tokens", maximum=(2**31 - 1) // cell)
        if most != MOST_TOKENS:
            self.warn_of(TOKEN_LIMIT.detailed(cure=f"Run llama.cpp with --image-max-tokens {most}."))
        return Vision.from_config(
            tower,
            processor,
            eps=1e-5,
            activation=None,
            image_size=side * patch,
            output_width=text_width(config),
            keys={"spatial_merge_size": 2, **limit_keys((cell, most * cell), TRAINED_IMAGE_KEYS)},
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        require_table(tensors, hparams)


@register(GLIMMER)
class GlimmerVision(_Vision):
    pass


@register(SPARK)
class SparkVision(_Vision):
    pass


@register(SPARK)
class SparkAudio(Converter[Audio]):
    projector = "muse-spark-audio"
    encoder = "audio"
    tower_sections = ("audio_config",)
    tower_defaults = AUDIO_DEFAULTS

    def choose_names(self, config: Config) -> Names:
        """The file numbers the blocks of all stages through."""
        names = Names("audio_tower", "", {"norm": "a.pre_ln", "proj": "mm.a.fc", "post_proj_norm": "a.post_ln"})
        names |= Names("audio_tower.layers.{stage}.patch_embedder", "a.patch.{stage}", {"proj": "", "norm": "norm"})
        depths = self.tower.integers("depths")
        if min(depths, default=-1) < 0 or sum(depths) > MAX_BLOCKS:
            self.tower.refuse("depths", f"the stages must have 0 to {MAX_BLOCKS} blocks in all")
            return names
        places = ((stage, index) for stage, count in enumerate(depths) for index in range(count))
        for block, (stage, index) in enumerate(places):
            names |= Names(f"audio_tower.layers.{stage}.conv_blocks.{index}", "a", {
                "conv": f"conv1d.{block}", "norm": f"conv1d.{block}.norm",
                "mlp.fc1": f"blk.{block}.ffn_up", "mlp.fc2": f"blk.{block}.ffn_down",
            })  # fmt: skip
        return names

    def hparams(self, config: Config) -> Audio:
        tower = self.tower
        stages = {key: list(tower.integers(key)) for key in ("patch_sizes", "hidden_sizes", "depths")}
        tower.require("hidden_act", *GELUS)
        self.processor.require("sampling_rate", MuseAudio.sample_rate)
        self.processor.require("padding_value", 0)
        samples = prod(stages["patch_sizes"])
        self.processor.require("samples_per_token", samples, why=f"patch_sizes makes a token of {samples} samples")
        width = max(stages["hidden_sizes"][-1:], default=1)
        return Audio(
            width=max(width, 1),
            heads=1,
            blocks=max(sum(stages["depths"]), 0),
            ffn=int(width * tower.number("mlp_ratio")),
            eps=tower.number("rms_norm_eps"),
            mel_bins=1,
            output_width=text_width(config),
            keys={**stages, "conv_kernel_size": tower.integer("conv_kernel_size")},
        )
