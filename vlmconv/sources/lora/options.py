"""Which settings of `adapter_config.json` leave an adapter a plain sum."""

from collections.abc import Iterable

from vlmconv.core.text import printable, quoted
from vlmconv.sources.checkpoint import Adapter

_APPLIED = (
    "r lora_alpha rank_pattern alpha_pattern use_rslora use_dora lora_bias bias modules_to_save "
    "trainable_token_indices ensure_weight_tying init_lora_weights"
)
#: These choose modules, which the tensors show, or matter only while training, or only with another option.
_HARMLESS = (
    "peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode runtime_config "
    "target_modules exclude_modules target_parameters layers_to_transform layers_pattern modules_to_tie "
    "target_modules_to_tie lora_dropout megatron_config megatron_core qalora_group_size "
    "eva_config corda_config astra_config lora_ga_config loftq_config "
    # Of PEFT before 0.3, of ms-swift, and of Unsloth.
    "merge_weights lora_dtype lorap_lr_ratio lorap_emb_lr swift_type unsloth_fixed unsloth_version"
)
#: Under these, a trained layer is not the base plus B times A.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "use_bdlora", "use_qalora")
_KNOWN = frozenset(f"{_APPLIED} {_HARMLESS}".split()).union(_UNMERGEABLE)
#: Initializations that leave the base weights as they are. PiSSA, OLoRA, CorDA, LoftQ, LoRA-GA and Astra do not.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def refuse_unknown_options(adapter: Adapter) -> None:
    """PEFT adds variants often, and nothing tells which modules a new one acts on."""
    _refuse(adapter, (key for key in adapter.config if key not in _KNOWN))


def refuse_unmergeable(adapter: Adapter) -> None:
    """For a module that is merged. An adapter of these kinds that changes only the text model stops no mmproj."""
    _refuse(adapter, _UNMERGEABLE)
    if str(start := adapter.config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise adapter.refusal(
            f"init_lora_weights is {quoted(start)}, so the adapter may belong to changed base weights. "
            "Merge it with peft first"
        )


def _refuse(adapter: Adapter, keys: Iterable[str]) -> None:
    if key := next(filter(adapter.config.get, keys), None):
        raise adapter.refusal(
            f"{printable(key)} is set, so the adapter may not be a plain sum of B times A. Merge it with peft first"
        )
