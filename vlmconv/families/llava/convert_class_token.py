"""The remedies for the class token of a CLIP tower in the `mlp` graph.

That graph appends the class token to the patches, but adds positions and drops row 0 as if the token came first.
"""

from vlmconv.conversion.converter import AnyConverter
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.workarounds import Workaround, class_row_last
from vlmconv.families.llava import CLASS_TOKEN, SHIFT
from vlmconv.families.llava.convert_shift_block import add_shift_block
from vlmconv.mmproj.graphs.mlp import SHIFT_BLOCK
from vlmconv.mmproj.metadata import Value
from vlmconv.tensor import Tensor

CLASS_ROW_LAST = Workaround("llava-class-row-last", str(SHIFT), needs_the_fault=True)
SHIFTED = Workaround(
    SHIFT_BLOCK,
    "llama.cpp misplaces CLIP's class token. Added a block that puts every token back in its place; a build without "
    "that fault needs --runtime plain instead. On Vulkan the block gives wrong rows without flash attention: keep that "
    "on, or set GGML_VK_DISABLE_F16=1. `vlmconv verify --device` tries any GPU",
    needs_the_fault=True,
)

_TABLE = "v.position_embd.weight"


def mend_class_token(
    converter: AnyConverter, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision
) -> None:
    """Apply the remedy that `--runtime` and `--exact-clip` choose. For a converter's `rewrite`."""
    job = converter.job
    exact = job.options.get("exact_clip")
    if job.runtime == "plain":
        if exact:
            converter.findings.problem("--exact-clip is a workaround, and --runtime plain applies none; drop one")
        converter.warn_of(CLASS_TOKEN)
        return
    tensors[_TABLE] = class_row_last(tensors[_TABLE])
    if exact:
        add_shift_block(tensors, metadata, hparams)
    converter.apply(SHIFTED if exact else CLASS_ROW_LAST)
