"""Whisper's encoder, a second norm, and a gated MLP over stacks of frames.

llama.cpp applies that second norm to a whole stack. Frames that each have a mean of 0 and a variance of 1 pass through
it unchanged, so one more block takes over Whisper's final norm, which leaves the runtime's free to make them so.
"""

import numpy as np

from vlmconv.conversion.hparams import Audio, text_width
from vlmconv.conversion.names import Names
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute, full
from vlmconv.families.meralion import MERALION, STACK_NORM
from vlmconv.families.shared.towers.whisper import WhisperConverter, whisper_names
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs.meralion import NORM_BLOCK
from vlmconv.projectors.graphs.whisper import CHUNK_SECONDS, LONGEST_SOUND, POSITIONS, STACK_FACTOR

FRAMES_NORMED = Workaround(
    NORM_BLOCK, "added a block that normalizes each frame, because llama.cpp normalizes only whole stacks of them"
)

#: A block can only add to the stream. At this gain, what was there before is lost in the rounding.
_GAIN = 2.0**24
_ADAPTER = {"mlp_adapter.0": "0", "gate_proj": "1", "pool_proj": "2", "out_proj": "3"}


@register(MERALION)
class Meralion(WhisperConverter):
    projector = "meralion"
    layouts = "A*STAR"
    tower_sections = ("speech_config",)
    names = (
        whisper_names("speech_encoder")
        | Names(table={"ln_speech": "mm.a.norm_pre"})
        | Names("speech_audio_adapter", "mm.a.mlp", _ADAPTER)
    )

    def hparams(self, config: Config) -> Audio:
        self.tower.require("max_source_positions", POSITIONS)
        self.processor.require("whisper_chunk_size", CHUNK_SECONDS)
        config.require("speech_mlp_use_projection", True)
        stack = config.integer("speech_mlp_scale_factor", default=15)
        if POSITIONS % stack:
            config.refuse("speech_mlp_scale_factor", f"it must divide the {POSITIONS} frames of a chunk")
        longest = self.processor.integer("time_duration_limit", default=300, minimum=CHUNK_SECONDS)
        return self.audio(output_width=text_width(config), keys={STACK_FACTOR: u32(stack), LONGEST_SOUND: u32(longest)})

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio) -> None:
        if self.job.runtime == "plain":
            self.warn_of(STACK_NORM)
            return
        width = hparams.width
        # GELU(x) - GELU(-x) is x.
        signs = compute(
            lambda: np.vstack([np.eye(width), -np.eye(width)]), (2 * width, width), "plus and minus identity"
        )
        block = {
            **{f"attn_{name}.weight": full([width, width], 0) for name in ("q", "k", "v", "out")},
            **{f"{name}.bias": full([width], 0) for name in ("ln1", "attn_q", "attn_v", "attn_out", "ffn_down")},
            "ln1.weight": full([width], 0),
            "ln2.weight": tensors["a.post_ln.weight"],
            "ln2.bias": tensors["a.post_ln.bias"],
            "ffn_up.weight": signs,
            "ffn_up.bias": full([2 * width], 0),
            "ffn_down.weight": signs.permute(1, 0),
            "ls2.weight": full([width], _GAIN),
        }
        tensors.update({f"a.blk.{hparams.blocks}.{name}": tensor for name, tensor in block.items()})
        tensors.update({"a.post_ln.weight": full([width], 1), "a.post_ln.bias": full([width], 0)})
        metadata["clip.audio.block_count"] = u32(hparams.blocks + 1)
        self.apply(FRAMES_NORMED)
