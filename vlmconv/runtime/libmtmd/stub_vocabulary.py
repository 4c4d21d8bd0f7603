"""A stub text model.

libmtmd takes three things from the text model: a vocabulary for its markers, the kind of positions, and a width to
check against the file's. A model loaded for its vocabulary alone has no width, and the tested release lets that pass,
so a few kilobytes without tensors suit even a damaged mmproj. Other builds, and streams, need the right width, and so
a whole model: one thin block of zeros.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import gguf
import numpy as np

from vlmconv.core.errors import FormatError
from vlmconv.mmproj.reader import GgufFile
from vlmconv.projectors.conformance import check_graph
from vlmconv.projectors.graphs import Graph, graphs_of
from vlmconv.projectors.rewrites import as_loaded

#: The size of the block's one head and of its FFN.
_THIN = 8


@dataclass(frozen=True)
class StandIn:
    #: libmtmd looks some markers up as whole tokens. It spells other text out, which single bytes can always do.
    markers: tuple[str, ...] = ()
    multi_axis_positions: bool = False
    streams: bool = False
    stream_delay: int = 0
    #: None for a vocabulary alone.
    width: int | None = None

    @classmethod
    def beside(cls, file: GgufFile, *, sized: bool) -> Self:
        try:
            graphs = graphs_of(file.metadata, as_loaded(file.metadata, file.tensors))
            streams = any(graph.streams for graph in graphs)
            return cls(
                tuple(dict.fromkeys(marker for graph in graphs for marker in graph.markers if len(marker) > 1)),
                any(graph.multi_axis_positions for graph in graphs),
                streams,
                max((graph.stream_delay for graph in graphs), default=0),
                _row_width(graphs[0]) if graphs and (sized or streams) else None,
            )
        except FormatError:
            return cls()  # libmtmd's own error for such a file says more.

    def write(self, path: Path) -> None:
        spelling = _byte_spelling()
        tokens = [*spelling, *self.markers]
        architecture = "qwen3vl" if self.multi_axis_positions else "mistral3" if self.stream_delay else "llama"
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.USER_DEFINED] * len(self.markers))
        writer.add_token_merges([f"{spelling[0]} {spelling[1]}"])  # It may not be empty; no marker has these bytes.
        if self.width:
            self._add_block(writer, self.width, len(tokens))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _add_block(self, writer: gguf.GGUFWriter, width: int, vocabulary: int) -> None:
        sizes = {"embedding_length": width, "block_count": 1, "attention.head_count": 1}
        thin = ("context_length", "feed_forward_length", "attention.key_length", "attention.value_length")
        for key, size in {**sizes, **dict.fromkeys(thin, _THIN), "realtime_delay_tokens": self.stream_delay}.items():
            writer.add_uint32(f"{writer.arch}.{key}", size)
        writer.add_layer_norm_rms_eps(1e-5)
        shapes: dict[str, tuple[int, ...]] = {"token_embd": (vocabulary, width)}
        shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
        shapes |= {f"blk.0.{name}": (_THIN, width) for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")}
        shapes |= dict.fromkeys(("blk.0.attn_output", "blk.0.ffn_down"), (width, _THIN))
        if self.multi_axis_positions:
            writer.add_rope_dimension_sections([2, 1, 1, 0])
            shapes |= dict.fromkeys(("blk.0.attn_q_norm", "blk.0.attn_k_norm"), (_THIN,))
        for name, shape in shapes.items():
            writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))


def _row_width(graph: Graph) -> int:
    width = check_graph(graph).output_width
    return graph.row_width(width) if width else graph.integer("projection_dim", maximum=1 << 16)


def _byte_spelling() -> list[str]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the other bytes from U+0100."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]
