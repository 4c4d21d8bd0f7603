"""Experts, which checkpoints hold one by one or stacked, as llama.cpp's tensors of (expert, output, input)."""

from collections.abc import Mapping

from vlmconv.conversion.names import Bare, Names
from vlmconv.core.config import Config
from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Tensor, concat, stack
from vlmconv.core.text import printable, shape_text
from vlmconv.text_models.converter import Shapes
from vlmconv.text_models.hparams import BLOCKS, EXPERT_SIZE, EXPERTS, HIDDEN_SIZE, Hparams

#: LLAMA_MAX_EXPERTS
_MAX_EXPERTS = 1024


def names(module: str) -> Names:
    """The targets only hold the stored tensors until `gather` has run."""
    stacked = {
        f"{part}_proj{suffix}": Bare(f"stacked.{part}") for part in ("gate_up", "down") for suffix in ("", ".weight")
    }
    single = {f"{{expert}}.{part}_proj.weight": Bare(f"{{expert}}.{part}") for part in ("gate", "up", "down")}
    return Names(f"layers.{{block}}.{module}", "blk.{block}.experts", stacked | single)


def keys(config: Config, used_key: str = "num_experts_per_tok") -> Mapping[str, int]:
    count = config.integer("num_experts", "num_local_experts", maximum=_MAX_EXPERTS)
    return {
        EXPERTS: count,
        "expert_used_count": config.integer(used_key, maximum=count),
        EXPERT_SIZE: config.integer("moe_intermediate_size", "expert_intermediate_size"),
    }


def shapes(hparams: Hparams, *, joined: bool = False) -> Shapes:
    count, inner, width = hparams[EXPERTS], hparams[EXPERT_SIZE], hparams[HIDDEN_SIZE]
    found: Shapes = {"ffn_gate_inp": (count, width), "ffn_down_exps": (count, width, inner)}
    if joined:
        return found | {"ffn_gate_up_exps": (count, 2 * inner, width)}
    return found | dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (count, inner, width))


def gather(tensors: dict[str, Tensor], hparams: Hparams, *, joined: bool = False) -> None:
    """Replace each block's stored experts. If `joined`, an expert's gate and up matrices stay one."""
    for block in range(hparams[BLOCKS]):
        prefix = f"blk.{block}.experts."
        is_stacked = any(f"{prefix}stacked.{part}" in tensors for part in ("gate_up", "down"))
        gates, ups, downs = (_unstacked if is_stacked else _single)(tensors, prefix, hparams)
        both = {"gate_up": [concat(pair) for pair in zip(gates, ups, strict=True)]} if joined else {}
        for part, matrices in ((both or {"gate": gates, "up": ups}) | {"down": downs}).items():
            tensors[f"blk.{block}.ffn_{part}_exps.weight"] = stack(matrices)


def _take(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        _, block, _, expert, part = name.split(".")
        raise SourceError(
            f"{part}_proj of layer {block}'s {'experts' if expert == 'stacked' else f'expert {expert}'} is missing. "
            "Download or save the checkpoint again"
        )
    return tensors.pop(name)


def _single(tensors: dict[str, Tensor], prefix: str, hparams: Hparams) -> list[list[Tensor]]:
    experts = range(hparams[EXPERTS])
    return [[_take(tensors, f"{prefix}{expert}.{part}") for expert in experts] for part in ("gate", "up", "down")]


def _unstacked(tensors: dict[str, Tensor], prefix: str, hparams: Hparams) -> list[list[Tensor]]:
    """Qwen3-VL was published with (expert, input, output). Of the two stacks, at least one is not square."""
    count, inner, width = hparams[EXPERTS], hparams[EXPERT_SIZE], hparams[HIDDEN_SIZE]
    first, down = (_take(tensors, f"{prefix}stacked.{part}") for part in ("gate_up", "down"))
    usual = ((count, 2 * inner, width), (count, width, inner))
    if (first.shape, down.shape) == usual:
        both = first.unstack()
        return [*([matrix.slice(at, at + inner) for matrix in both] for at in (0, inner)), down.unstack()]
    if (first.shape, down.shape) == ((count, width, 2 * inner), (count, inner, width)):
        both = first.unstack()
        halves = ([matrix.transposed(at, at + inner) for matrix in both] for at in (0, inner))
        return [*halves, [matrix.transposed(0, width) for matrix in down.unstack()]]
    raise first.misfit(
        f"with {printable(down.origin)} {shape_text(down.shape)} the config implies "
        f"{' and '.join(map(shape_text, usual))}, or both transposed"
    )
