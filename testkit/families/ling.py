import ctypes
from contextlib import ExitStack

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd

from testkit.families.qwen import LIMITS, SIZES, model
from testkit.harness import Case, image, renamed
from vlmconv.runtime.libmtmd.stub_vocabulary import StandIn

TOWER = SIZES | {
    "model_type": "qwen3_moe_vit", "depth": 2, "patch_size": 16, "num_position_embeddings": 64, "out_hidden_size": 256,
    "disable_merger_proj": True, "deepstack_visual_indexes": [],
}  # fmt: skip
LING = model("BailingMoeV3VLForConditionalGeneration", "bailing_moe_v3_vl", TOWER, LIMITS | {"patch_size": 16})


def is_numbered_from_its_corner(bench):
    """An image of 5x3 tokens at position 10. The model would start at column 8 and row 9, and go on at 11."""
    StandIn(multi_axis_positions=True).write(text_model := bench.folder / "text.gguf")
    params, marker = llama_cpp.llama_model_default_params(), mtmd.mtmd_default_marker()
    params.vocab_only = True
    with ExitStack() as stack:
        stack.callback(
            llama_cpp.llama_model_free, text := llama_cpp.llama_model_load_from_file(bytes(text_model), params)
        )
        options = mtmd.mtmd_context_params_default()
        options.use_gpu = options.warmup = False
        stack.callback(mtmd.mtmd_free, context := mtmd.mtmd_init_from_file(bytes(bench.file()), text, options))
        stack.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
        stack.callback(mtmd.mtmd_bitmap_free, black := mtmd.mtmd_bitmap_init(160, 96, (ctypes.c_uint8 * 46_080)()))
        prompt = mtmd.mtmd_input_text(marker, len(marker))
        assert not mtmd.mtmd_tokenize(context, chunks, prompt, (ctypes.c_void_p * 1)(black), 1)
        tokens = mtmd.mtmd_input_chunk_get_tokens_image(mtmd.mtmd_input_chunks_get(chunks, 1))
        first = mtmd.mtmd_image_tokens_get_decoder_pos(tokens, 10, 0)
        return (first.x, first.y, 10 + mtmd.mtmd_image_tokens_get_n_pos(tokens)) == (10, 10, 15)


CASES = [
    Case(
        "ling-3",
        LING.laid_out(renamed({"^visual": "model.visual"})),
        inputs=[image(333, 500), image(41, 30)],
        shows={"text positions": is_numbered_from_its_corner},
    )
]
