"""InternVL 2 to 3.5 and Intern-S1, in OpenGVLab's layout and in transformers'."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import isqrt

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, blocks_up_to, depth, text_width
from vlmconv.conversion.names import Bare, Drop, Names, Split
from vlmconv.conversion.rewrites.pinpoints import stretch_to_one_view
from vlmconv.conversion.rewrites.positions import positions_into_patch_bias
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, concat, full
from vlmconv.families.internvl import INTERNVL, LEAST_TILES, ONE_TILE, THUMBNAIL, TILE_CHOICE, TILES_LETTERBOXED
from vlmconv.families.shared.towers.resampling import resize_table
from vlmconv.mmproj.metadata import Value, boolean, u32
from vlmconv.projectors.graphs.internvl import POSITIONS_IN_BIAS, RMS_BLOCKS, RMS_WIDTH

ANY_BUILD = Workaround(
    POSITIONS_IN_BIAS,
    "put the position embeddings into the patch bias, because llama.cpp builds before August 2026 misplace the class "
    "token",
)
IDLE_BLOCKS = Workaround(
    "internvl-idle-blocks", f"added blocks that do nothing, because llama.cpp uses RMS norm only with {RMS_BLOCKS}"
)

TOWER_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "norm_type": "layer_norm",
    "attention_bias": False,
    "use_qk_norm": False,
}
#: OpenGVLab's code defaults to the 6B tower.
ORIGINAL_DEFAULTS = {
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "image_size": 224,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "norm_type": "rms_norm",
    "qkv_bias": False,
    "qk_normalization": True,
}

_TABLE = "v.position_embd.weight"
_MLP = {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}

ORIGINAL_NAMES = (
    Names("vision_model.embeddings", "v", {
        "class_embedding": Bare("class_embd"),
        "position_embedding": Bare("position_embd.weight"),
        "patch_embedding": "patch_embd",
    })
    | Names("vision_model.encoder.layers.{block}", "v.blk.{block}", {
        "attn.qkv": Split("attn_q", "attn_k", "attn_v"),  # The runtime's fused path lacks full-width Q/K norms.
        "attn.q_norm": "attn_q_norm", "attn.k_norm": "attn_k_norm", "attn.proj": "attn_out",
        "norm1": "ln1", "norm2": "ln2", "ls1": Bare("ls1.weight"), "ls2": Bare("ls2.weight"), **_MLP,
    })
    | Names("mlp1", "mm.model.mlp", {"0": "0", "1": "1", "3": "3"})
)  # fmt: skip

TRANSFORMERS_NAMES = (
    Names("vision_tower", "v", {
        "embeddings.cls_token": Bare("class_embd"),
        "embeddings.position_embeddings": Bare("position_embd.weight"),
        "embeddings.patch_embeddings.projection": "patch_embd",
        "embeddings.mask_token": Drop(),
        "layernorm": "post_ln",
    })
    | Names("vision_tower.encoder.layer.{block}", "v.blk.{block}", {
        "attention.q_proj": "attn_q", "attention.k_proj": "attn_k", "attention.v_proj": "attn_v",
        "attention.q_norm": "attn_q_norm", "attention.k_norm": "attn_k_norm", "attention.projection_layer": "attn_out",
        "layernorm_before": "ln1", "layernorm_after": "ln2",
        "lambda_1": Bare("ls1.weight"), "lambda_2": Bare("ls2.weight"), **_MLP,
    })
    | Names("multi_modal_projector", "mm.model.mlp", {"layer_norm": "0", "linear_1": "1", "linear_2": "3"})
)  # fmt: skip


@register(INTERNVL)
class InternVL(Converter[Vision]):
    projector = "internvl"
    layouts = "OpenGVLab, transformers"
    resample = 3
    square_input = True
    names = ORIGINAL_NAMES | TRANSFORMERS_NAMES

    @cached_property
    def original(self) -> bool:
        return self.holds("vision_model.")

    @cached_property
    def tower(self) -> Config:
        return self.config.section("vision_config").with_defaults(
            ORIGINAL_DEFAULTS if self.original else TOWER_DEFAULTS
        )

    @property
    def layer_key(self) -> str:
        return "select_layer" if self.original else "vision_feature_layer"

    @property
    def final_norm(self) -> bool:
        last = self.config.index(self.layer_key, default=-1) == -1
        return last and not self.original and not self.tower.switch("use_mean_pooling", True)

    @property
    def rms(self) -> bool:
        return self.tower.choice("norm_type", {"layer_norm": False, "rms_norm": True})

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        # OpenGVLab's code takes v1 where the key is absent.
        config.with_defaults({"ps_version": "v1"} if self.original else {}).require(
            "ps_version", "v2", why="llama.cpp has only the pixel shuffle of v2"
        )
        config.require("projector_hidden_act", *GELUS)
        config.require("vision_feature_select_strategy", "default")
        tower.require("use_absolute_position_embeddings", True)
        stored = depth(tower, "num_hidden_layers")
        vision = Vision.from_config(
            tower,
            self.processor,
            blocks=blocks_up_to(config, self.layer_key, config.index(self.layer_key, default=-1), stored),
            stored_blocks=stored,
            image_size=config.side("force_image_size") if config.has("force_image_size") else tower.side("image_size"),
            output_width=text_width(config),
            keys={
                "projector.scale_factor": u32(config.reciprocal("downsample_ratio", default=0.5)),
                **self._tiles(config),
            },
        )
        self._check_norm(vision)
        return replace(vision, keys={**vision.keys, "block_count": u32(RMS_BLOCKS)}) if self.rms else vision

    def _tiles(self, config: Config) -> dict[str, Value]:
        if not self.original:
            least = self.processor.integer("min_patches", default=1)
            most = self.processor.integer("max_patches", default=12)
        elif not config.flag("dynamic_image_size", default=False):
            least = most = 1
        else:
            least, most = config.integer("min_dynamic_patch", default=1), config.integer("max_dynamic_patch", default=6)
        keys = {"preproc_min_tiles": u32(1), "preproc_max_tiles": u32(most)}
        if most > 1:
            self.warn_of(TILE_CHOICE)
            self.warn_of(TILES_LETTERBOXED)
        if least > 1:
            keys["vlmconv.processor.min_tiles"] = u32(least)
            self.warn_of(LEAST_TILES)
        if not (config.flag("use_thumbnail", default=False) if self.original else config.switch("use_thumbnail", True)):
            keys["vlmconv.processor.use_thumbnail"] = boolean(False)
            if most > 1:
                self.warn_of(THUMBNAIL)
        return keys

    def _check_norm(self, vision: Vision) -> None:
        tower = self.tower
        rule = f"llama.cpp uses RMS norm exactly for a width of {RMS_WIDTH} with {RMS_BLOCKS} blocks"
        if self.rms:
            if vision.width != RMS_WIDTH or vision.blocks > RMS_BLOCKS:
                tower.refuse("norm_type", f"{rule}, and this tower has {vision.width} with {vision.blocks}")
            if self.final_norm:
                tower.refuse("use_mean_pooling", "llama.cpp cannot follow RMS blocks with a LayerNorm")
        elif (vision.width, vision.blocks) == (RMS_WIDTH, RMS_BLOCKS):
            tower.refuse("norm_type", rule)
        else:
            for key in ("qk_normalization", "use_qk_norm"):
                tower.require(key, False, why="llama.cpp has no RMS norm of Q and K in a LayerNorm tower")

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        if not self.final_norm:
            tensors.pop("v.post_ln.weight", None)
            tensors.pop("v.post_ln.bias", None)
        tensors["v.class_embd"] = tensors["v.class_embd"].reshape(hparams.width)
        table = tensors[_TABLE] = tensors[_TABLE].reshape(-1, hparams.width)
        stored, wanted = isqrt(max(table.shape[0] - 1, 0)), hparams.image_size // hparams.patch_size
        if stored != wanted and stored == self.tower.side("image_size") // hparams.patch_size:
            tensors[_TABLE] = concat([table.slice(0, 1), resize_table(table.slice(1, table.shape[0]), stored, wanted)])
        if self.rms and hparams.blocks < RMS_BLOCKS:
            tensors.update(_idle_blocks(tensors, hparams))
            self.apply(IDLE_BLOCKS)

    def expected(self, config: Config) -> Mapping[str, bool]:
        bias = self.tower.flag("qkv_bias", "attention_bias")
        qk_norm = self.tower.flag("qk_normalization", "use_qk_norm")
        return {
            **{f"v.blk.{{block}}.attn_{part}.bias": bias for part in "qkv"},
            **{f"v.blk.{{block}}.attn_{part}_norm.weight": qk_norm for part in "qk"},
            **{f"v.post_ln.{part}": self.final_norm for part in ("weight", "bias")},
            "v.blk.{block}.attn_out.bias": True,
        }

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if ANY_BUILD.suits(self.job.runtime):
            positions_into_patch_bias(tensors, (1, hparams.width))
            self.apply(ANY_BUILD)
        if metadata["clip.vision.preproc_max_tiles"].value == 1:
            if stretch_to_one_view(self, metadata):
                metadata["clip.vision.preproc_min_tiles"] = u32(0)  # Else llama.cpp adds a grid of its own.
            else:
                self.warn_of(ONE_TILE)


def _idle_blocks(tensors: dict[str, Tensor], hparams: Vision) -> dict[str, Tensor]:
    """All-zero blocks shaped like the first, but with the narrowest FFN that every tensor type fits."""
    shapes = {name.removeprefix("v.blk.0."): tensor.shape for name, tensor in tensors.items() if ".blk.0." in name}
    shapes |= {"ffn_up.weight": (256, hparams.width), "ffn_up.bias": (256,), "ffn_down.weight": (hparams.width, 256)}
    idle = range(hparams.blocks, RMS_BLOCKS)
    return {f"v.blk.{block}.{name}": full(shape, 0) for block in idle for name, shape in shapes.items()}
