"""An adapter on the token table and the output head, which may be tied in the base and may have been resized.

PEFT wraps the two separately, so in training a change to one of them left the other as it was. The model that was
trained has two tables then, although PEFT's own merge would write both changes into one.
"""

from collections.abc import Mapping

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Tensor
from vlmconv.sources.checkpoint import Adapter, Checkpoint
from vlmconv.sources.comparing import same_values
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.lora.merge import merge, token_indices
from vlmconv.sources.text_model import TextTables, is_tied

Parts = Mapping[str, Tensor]


def merge_tables(
    base: Checkpoint, names: TextTables, adapter: Adapter, table: Parts, head: Parts, recent: PreparedCache
) -> tuple[Tensor, Tensor]:
    """The table and the head with the adapter's parts for each. If they are still tied, they are one object."""

    def merged(tensor: Tensor, parts: Parts) -> Tensor:
        return merge(tensor, parts, adapter, recent, resizable=True)

    old = base.tensors[names.table]
    if not is_tied(base, sampled=True):
        pair = merged(old, table), merged(base.tensors[names.head], head)
    else:
        # Weights that were saved without a wrapper are those of the one parameter that both modules use.
        plain = [
            parts["whole"] for parts in (table, head) if "whole" in parts and not _is_copy(adapter, parts["whole"])
        ]
        old = merged(old, {"whole": plain[0]}) if plain else old
        is_one = len(plain) < 2 or same_values(*plain, sampled=True)
        if is_one and _stay_tied(adapter, table, head):
            return (tied := merged(old, table)), tied
        pair = merged(old, table), merged(old, head)
    if pair[0].shape[0] != pair[1].shape[0] and old.shape == base.tensors.get(names.head, old).shape:
        raise SourceError(
            f"{adapter.label} has {pair[0].shape[0]} tokens in its token table and {pair[1].shape[0]} in its output "
            "head, since only one was saved resized. Save the adapter again with save_embedding_layers=True"
        )
    return pair


def _stay_tied(adapter: Adapter, table: Parts, head: Parts) -> bool:
    ensured = bool(adapter.config.get("ensure_weight_tying"))
    for parts in (table, head):
        if "whole" in parts and _is_copy(adapter, parts["whole"]) and not (ensured and "whole" in table):
            return False
    if "tokens" in head and not (
        "tokens" in table
        and token_indices(adapter, table["tokens"]) == token_indices(adapter, head["tokens"])
        and same_values(table["tokens"], head["tokens"])
    ):
        return False
    factors = (table.keys() | head.keys()) - {"whole", "tokens"}
    if factors == {"embedding_A", "embedding_B", "A", "B"} and ensured:
        pairs = ((table["embedding_A"], head["B"]), (table["embedding_B"], head["A"]))
        return all(same_values(one.permute(1, 0), other, sampled=False) for one, other in pairs)
    return not factors


def _is_copy(adapter: Adapter, tensor: Tensor) -> bool:
    """Whether it is one of `modules_to_save`, which PEFT trains as a copy."""
    module, saved = tensor.origin.removesuffix(".weight"), adapter.config.get("modules_to_save")
    listed = saved if isinstance(saved, list) else []
    return ".modules_to_save" in module or any(module.endswith(str(ending)) for ending in listed)
