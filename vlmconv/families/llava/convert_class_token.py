"""The workarounds for the class token of a CLIP tower in the `mlp` graph.

That graph appends the class token to the patches, but adds positions and drops token 0 as if it came first.
"""

from vlmconv.conversion.converter import AnyConverter
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.rewrites.class_token import put_class_token_first
from vlmconv.conversion.workarounds import Workaround, class_row_last
from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Tensor
from vlmconv.families.llava import CLASS_TOKEN, SHIFT
from vlmconv.mmproj.metadata import Value
from vlmconv.projectors.graphs import mlp

CLASS_ROW_LAST = Workaround(mlp.CLASS_ROW_LAST, str(SHIFT), needs_the_fault=True)
CLASS_TOKEN_FIRST = Workaround(
    mlp.CLASS_TOKEN_FIRST, "added two blocks that put CLIP's class token first, because llama.cpp puts it last"
)

_TABLE = "v.position_embd.weight"


def mend_class_token(
    converter: AnyConverter, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision
) -> None:
    """Apply the workaround that `--runtime` and `--no-exact-clip` choose. For a converter's `rewrite`."""
    workaround = CLASS_TOKEN_FIRST if converter.job.options.get("exact_clip", True) else CLASS_ROW_LAST
    if not workaround.suits(converter.job.runtime):
        converter.warn_of(CLASS_TOKEN)
        return
    if workaround is CLASS_ROW_LAST:
        tensors[_TABLE] = class_row_last(tensors[_TABLE])
    else:
        try:
            put_class_token_first(tensors, metadata, hparams)
        except SourceError as error:
            raise SourceError(
                f"cannot move CLIP's class token: {error}. With --no-exact-clip, the embeddings come one position early"
            ) from None
    converter.apply(workaround)
