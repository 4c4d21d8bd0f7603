"""GLM-ASR, as transformers saves it and as Z.ai first published it.

The model has RoPE, and llama.cpp's graph a position table instead. The default file computes the former and zeroes the
latter. With --runtime plain the table is Whisper's, as in the files of llama.cpp's converter.
"""

from dataclasses import replace

from vlmconv.conversion.hparams import GELUS, Audio, text_width
from vlmconv.conversion.names import Bare, Drop, Names
from vlmconv.conversion.rewrites.rotary import ROTARY, Rope, rotate_in_norms
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.glm_asr import GLM_ASR, NO_ROTATION
from vlmconv.families.shared.towers.whisper import (
    WHISPER_DEFAULTS,
    WhisperConverter,
    block_names,
    sinusoids,
    whisper_names,
)
from vlmconv.mmproj.metadata import Value
from vlmconv.projectors.graphs.whisper import FRAME_ROWS, POSITIONS, STACK_FACTOR, TABLE

#: The tokens before and after the audio, with their ids in the published vocabulary.
_FRAME_TOKENS = {"<|begin_of_audio|>": 59261, "<|end_of_audio|>": 59262}
#: transformers' model counts its tokens by this number, whatever the config says.
_STACK = 4
_THETA, _ROTATED_SHARE = 10_000, 0.5


class _WithRope(WhisperConverter):
    projector = "glma"

    def rope(self, head_dim: int) -> Rope:
        raise NotImplementedError

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio) -> None:
        if not ROTARY.suits(self.job.runtime):
            self.warn_of(NO_ROTATION)
            return
        rotate_in_norms(tensors, metadata, hparams, self.rope(hparams.width // hparams.heads))
        self.apply(ROTARY)


@register(GLM_ASR)
class GlmAsr(_WithRope):
    names = (
        block_names("audio_tower")
        | Names("audio_tower.layers.{block}", "a.blk.{block}", {
            "input_layernorm": "ln1", "self_attn.o_proj": "attn_out", "post_attention_layernorm": "ln2",
            "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
        })
        | Names("audio_tower", "", {"conv1": "a.conv1d.1", "conv2": "a.conv1d.2", "norm": "mm.a.norm_pre"})
        | Names("multi_modal_projector", "mm.a.mlp", {"linear_1": "1", "linear_2": "2"})
    )  # fmt: skip

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return not config.has("whisper_config")

    def hparams(self, config: Config) -> Audio:
        audio = self.audio(output_width=text_width(config), keys={STACK_FACTOR: _STACK})
        self.tower.require("hidden_act", *GELUS)
        self.tower.require("num_key_value_heads", audio.heads, why="llama.cpp gives each head its own keys")
        self.tower.require("intermediate_size", _STACK * audio.width, why=f"it must hold {_STACK} frames")
        config.require("projector_hidden_act", *GELUS)
        return audio

    def rope(self, head_dim: int) -> Rope:
        tower = self.tower
        section = "rope_scaling" if tower.get("rope_scaling") else "rope_parameters"
        for key in (f"{section}.rope_type", f"{section}.type"):
            tower.require(key, "default", why="vlmconv writes only unscaled RoPE")
        keys = f"{section}.partial_rotary_factor", "partial_rotary_factor"
        rotated = int(head_dim * tower.number(*keys, default=_ROTATED_SHARE))
        if rotated % 2 or not 0 < rotated <= head_dim:
            key = next(filter(tower.has, keys), keys[0])
            tower.refuse(key, f"it must select an even number of a head's {head_dim} channels")
            rotated = 2
        return Rope(rotated // 2, tower.number(f"{section}.rope_theta", "rope_theta", default=_THETA))

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        tensors[TABLE] = sinusoids(hparams.width)
        markers = self.token_embeddings(_FRAME_TOKENS)
        tensors.update(zip(FRAME_ROWS, markers, strict=True))


@register(GLM_ASR)
class FirstGlmAsr(_WithRope):
    layouts = "Z.ai"
    tower_sections = ("whisper_config",)
    tower_defaults = WHISPER_DEFAULTS
    names = whisper_names("audio_encoder.whisper") | Names("audio_encoder", "", {
        "layer_norm": "mm.a.norm_pre", "adapting.0": "mm.a.mlp.1", "adapting.2": "mm.a.mlp.2",
        "audio_bos_eos_token.weight": Bare(*FRAME_ROWS),
        "proj": Drop(),  # The model never reads it.
    })  # fmt: skip
    required_section = "whisper_config"

    def hparams(self, config: Config) -> Audio:
        config = config.with_defaults({"merge_factor": 2, "use_rope": False})
        config.require("adapter_type", "mlp")
        config.require("mlp_adapter_act", *GELUS)
        config.require("merge_factor", _STACK, why=f"vlmconv can check only stacks of {_STACK} frames")
        config.require("use_rope", True, why="vlmconv can check only an encoder with rotary positions")
        self.tower.require("max_source_positions", POSITIONS)
        return replace(self.audio(output_width=text_width(config, "lm_config")), keys={STACK_FACTOR: _STACK})

    def rope(self, head_dim: int) -> Rope:
        """Z.ai's code fixes all of it."""
        if head_dim % 4:
            self.tower.refuse("encoder_attention_heads", f"RoPE cannot pair half of a head's {head_dim} channels")
        return Rope(max(head_dim // 4, 1), _THETA, interleaved=True)

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        tensors.update({name: tensors[name].reshape(-1) for name in FRAME_ROWS})
