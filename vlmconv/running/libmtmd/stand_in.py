"""A stand-in for the text model.

libmtmd takes three things from the text model: a vocabulary for its markers, the kind of positions, and a width to
check against the file's. A model loaded for its vocabulary alone has no width, and then passes that check, so one
file of a few kilobytes and no tensors suits every mmproj.
"""

from pathlib import Path

import gguf

# Markers that libmtmd looks up as whole tokens. It spells the others out, which the single bytes can always do.
WHOLE_TOKENS = (
    *("<image>", "</image>", "<slice>", "</slice>", "<fake_token_around_image>", "<global-img>", "\n\n"),
    *("<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"),
    *("<|IMG_LINE_BREAK|>", "<|img_thumbnail|>"),
)

# Projector types whose row count libmtmd gets right only beside a text model with multi-axis positions.
NEED_MROPE = frozenset({"hunyuanvl"})


def write_stand_in(path: Path, *, mrope: bool) -> None:
    spelling = _byte_spelling()
    tokens = [*spelling, *WHOLE_TOKENS]
    writer = gguf.GGUFWriter(path, "qwen2vl" if mrope else "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.USER_DEFINED] * len(WHOLE_TOKENS))
    writer.add_token_merges([f"{spelling[0]} {spelling[1]}"])  # The list may not be empty; no marker has these bytes.
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def _byte_spelling() -> list[str]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the other bytes from U+0100."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]
