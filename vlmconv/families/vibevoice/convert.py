"""VibeVoice ASR."""

from functools import cached_property
from itertools import count

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Audio, text_width
from vlmconv.conversion.names import Bare, Changed, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.shared.towers.conformer import as_matrix
from vlmconv.families.vibevoice import VIBEVOICE_ASR
from vlmconv.projectors.graphs.vibevoice_asr import DEPTHS, MOST_DEPTH, MOST_STAGES, STRIDES, TAPS, VibeVoice

PYRAMID_DEFAULTS = {
    "hidden_size": 64, "kernel_size": 7, "rms_norm_eps": 1e-5, "ffn_expansion": 4,
    "downsampling_ratios": (2, 2, 4, 5, 5, 8), "depths": (3, 3, 3, 3, 3, 3, 8),
}  # fmt: skip
_LEVELLING = {"sampling_rate": VibeVoice.sample_rate, "normalize_audio": True, "target_dB_FS": -25, "padding_value": 0}
_PYRAMIDS = ("acoustic", "semantic")

_BLOCK: Table = {
    "norm": "norm", "mixer.conv": Changed("dw", as_matrix), "gamma": Bare("ls1.weight"),
    "ffn_norm": "ffn_norm", "ffn.linear1": "ffn_up", "ffn.linear2": "ffn_down", "ffn_gamma": Bare("ls2.weight"),
}  # fmt: skip


@register(VIBEVOICE_ASR)
class VibeVoiceAsr(Converter[Audio]):
    encoder = "audio"
    projector = "vibevoice_asr"
    tower_sections = ("acoustic_tokenizer_encoder_config",)
    tower_defaults = PYRAMID_DEFAULTS

    @cached_property
    def depths(self) -> tuple[int, ...]:
        depths = self.tower.integers("depths")
        if len(depths) <= MOST_STAGES and all(0 <= depth <= MOST_DEPTH for depth in depths):
            return depths
        self.tower.refuse("depths", f"llama.cpp takes up to {MOST_STAGES} stages of up to {MOST_DEPTH} blocks")
        self.job.reading.incomplete = True
        return (1,)

    def choose_names(self, config: Config) -> Names:
        """The runtime numbers a pyramid's blocks straight through its stages."""
        names = Names()
        for number, kind in enumerate(_PYRAMIDS):
            root, target, blocks = f"{kind}_tokenizer_encoder", f"a.cnx.{number}", count()
            for stage, depth in enumerate(self.depths):
                source = f"{root}.conv_layers.{stage - 1}" if stage else f"{root}.stem"
                names |= Names(source, target, {"conv.conv": f"conv.{stage}"})
                for block in range(depth):
                    names |= Names(f"{source}.stage.{block}", f"{target}.blk.{next(blocks)}", _BLOCK)
            names |= Names(root, target, {"head.conv": f"conv.{len(self.depths)}"})
            names |= Names("multi_modal_projector", "mm.a", {
                f"{kind}_linear_1": f"mlp.{2 * number}", f"{kind}_norm": f"mlp_norm.{2 * number}",
                f"{kind}_linear_2": f"mlp.{2 * number + 1}",
            })  # fmt: skip
        return names

    def hparams(self, config: Config) -> Audio:
        tower = self.tower
        semantic = config.section("semantic_tokenizer_encoder_config").with_defaults(PYRAMID_DEFAULTS)
        for pyramid in (tower, semantic):
            pyramid.require("channels", 1)
            pyramid.require("hidden_act", *GELUS)
        ratios, eps = tower.integers("downsampling_ratios"), tower.number("rms_norm_eps")
        for key, differs in {
            "downsampling_ratios": semantic.integers("downsampling_ratios") != ratios,
            "rms_norm_eps": semantic.number("rms_norm_eps") != eps,
        }.items():
            if differs:
                semantic.refuse(key, "llama.cpp takes the acoustic encoder's value for both")
        self.processor.require_each(_LEVELLING)
        width = tower.integer("hidden_size")
        return Audio(
            width=width,
            heads=1,
            blocks=sum(self.depths),
            ffn=width * tower.integer("ffn_expansion", maximum=1024),
            eps=eps,
            mel_bins=1,
            output_width=text_width(config),
            keys={TAPS: tower.integer("kernel_size"), STRIDES: [1, *ratios], DEPTHS: list(self.depths)},
        )
