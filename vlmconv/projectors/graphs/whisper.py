"""Whisper on chunks of 30 s, with the projectors of Qwen2-Audio, Voxtral, GLM-ASR and Ultravox.

llama.cpp: `mtmd_graph_whisper_enc` in models/whisper-enc.cpp.
"""

from collections.abc import Iterable, Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Dimension, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div

#: Samples from one mel frame to the next, and in the window of each.
HOP, WINDOW = 160, 400
CHUNK_SECONDS = 30
CHUNK_FRAMES = 3000
#: The positions that the stem makes of one chunk.
POSITIONS = 1500
MAX_MEL_BINS = 256

TABLE = "a.position_embd.weight"
STACK_FACTOR = "projector.stack_factor"
#: The seconds after which the model's processor cuts audio off.
LONGEST_SOUND = "vlmconv.processor.chunk_length"
#: The embeddings that GLM-ASR's graph puts before and after those of each chunk.
FRAME_ROWS = ("v.boi", "v.eoi")
#: Workarounds.
VOXTRAL_UNAVERAGED = "voxtral-as-glma-type"
ROTARY_IN_NORMS = "rotary-in-qk-norms"
WINDOWS_IN_BIASES = "windows-in-biases"
#: The seconds that GLM-ASR's processor keeps.
_GLM_SECONDS = 630


class MelGraph(Graph):
    """Whisper's blocks on Whisper's spectrogram. Subclasses add a stem and a projector."""

    #: The rows of the position table that the graph reads.
    positions = POSITIONS

    @property
    def mel_bins(self) -> int:
        return self.integer("num_mel_bins", maximum=MAX_MEL_BINS)

    def stem(self) -> Iterator[Slot]:
        for index, inputs in ((1, self.mel_bins), (2, self.width)):
            yield Slot(f"a.conv1d.{index}.weight", (self.width, inputs, 3), Role.CONVOLUTION_1D)
            yield Slot(f"a.conv1d.{index}.bias", (self.width, 1))

    def encoder(self) -> Iterator[Slot]:
        yield Slot(TABLE, (None, self.width))
        yield from parts.blocks(self)
        yield from parts.norm("a.post_ln", self.width)

    def faults(self) -> Iterator[str]:
        if TABLE in self.tensors and (rows := self.shape(TABLE, 2)[0]) < self.positions:
            yield f"{TABLE} has {rows} rows, but the graph reads {self.positions}"


class Whisper(MelGraph):
    """Subclasses add a projector. Every chunk, however little audio it holds, gives `tokens_per_chunk` tokens."""

    #: How many neighbouring positions are averaged before the final norm.
    pooling = 1

    @property
    def tokens_per_chunk(self) -> int:
        return POSITIONS // self.pooling

    def tower(self) -> Iterator[Slot]:
        slots = [*self.stem(), *(slot for slot in self.encoder() if not slot.name.endswith("attn_k.bias"))]
        yield from self._rewritten(slots) if self._with_positions else slots

    @property
    def _with_positions(self) -> bool:
        """The heads have added channels, and the biases or gains of Q and K a row for each position."""
        return ROTARY_IN_NORMS in self.workarounds or WINDOWS_IN_BIASES in self.workarounds

    def _rewritten(self, slots: Iterable[Slot]) -> Iterator[Slot]:
        """Block 0 is fused, since it may have no attn_k.bias. Its biases of Q and V must exist, but are not read."""
        inner, windows = self.attention_width, WINDOWS_IN_BIASES in self.workarounds
        layers = [f"{block}.attn_{part}" for block in parts.block_names(self) for part in "qk"]
        shapes: dict[str, tuple[Dimension, ...]] = {
            **{f"{layer}.bias": (POSITIONS, self.head_dim) if windows else (inner,) for layer in layers[2:]},
            "a.blk.0.attn_qkv.bias": (POSITIONS if windows else 1, 3 * inner),
            "a.blk.0.attn_q.bias": (1,),
            "a.blk.0.attn_v.bias": (1,),
        }
        replaced = {f"a.blk.0.attn_{part}.weight" for part in "qkv"}
        if windows:
            shapes["a.conv1d.1.bias"] = (3 * self.width, None)
            replaced |= {"a.conv1d.1.weight", "a.conv1d.2.weight"}
            yield Slot("a.conv1d.1.weight", (3 * self.width, self.mel_bins, 3), Role.CONVOLUTION_1D)
            yield Slot("a.conv1d.2.weight", (self.width, 3 * self.width, 3), Role.CONVOLUTION_1D)
        else:
            shapes |= {f"{layer}_norm.weight": (POSITIONS, 1, self.head_dim) for layer in layers}
        yield Slot("a.blk.0.attn_qkv.weight", (3 * inner, self.width), Role.MATRIX)
        yield from parts.with_tables((slot for slot in slots if slot.name not in replaced), shapes)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if not self.blocks:
            yield "this graph needs at least one block"
        if "a.blk.0.attn_k.bias" in self.tensors:
            yield "llama.cpp aborts on a Whisper encoder that has a.blk.0.attn_k.bias"
        if WINDOWS_IN_BIASES in self.workarounds and CHUNK_FRAMES % (frames := self.shape("a.conv1d.1.bias", 1)[0]):
            yield f"a.conv1d.1.bias repeats every {frames} frames, which does not divide a chunk's {CHUNK_FRAMES}"

    def audio(self, samples: int) -> Layout:
        return Layout((*self.markers[:1], self.tokens_per_chunk * self.chunks(samples), *self.markers[1:]))

    def chunks(self, samples: int) -> int:
        return ceil_div(samples, CHUNK_FRAMES * HOP)


@graph("qwen2a", "qwen2.5o", modality="audio")
class Qwen2Audio(Whisper):
    title = "Qwen2-Audio, Qwen2.5-Omni"
    markers = ("<|audio_bos|>", "<|audio_eos|>")
    placeholders = ("<|audio_bos|><|AUDIO|><|audio_eos|>", "<|AUDIO|>")
    pooling = 2

    def slots(self) -> Iterator[Slot]:
        yield from self.tower()
        yield from parts.linear("mm.a.fc", OUT, self.width)

    def trained_audio(self, samples: int) -> int:
        seconds = self.integer(LONGEST_SOUND, 300 if self.projector == "qwen2.5o" else CHUNK_SECONDS)
        return ceil_div(min(samples, seconds * self.sample_rate), 2 * HOP) // 2


class Stacking(Whisper):
    """The projector reads several of the encoder's frames side by side."""

    required_keys = {STACK_FACTOR: "UINT32"}

    @property
    def stack(self) -> int:
        return self.integer(STACK_FACTOR, maximum=POSITIONS // self.pooling)

    @property
    def tokens_per_chunk(self) -> int:
        return ceil_div(CHUNK_FRAMES, self.stack) // 2 // self.pooling

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        # The graph rounds up to whole stacks with a bit mask, which rounds down for some widths, the usual 1280
        # among them. The loader's count always rounds down, and the two must agree.
        mask = self.width * self.stack - 1
        built = ((POSITIONS // self.pooling * self.width + mask) & ~mask) // (mask + 1)
        if self.stack > 1 and built != self.tokens_per_chunk:
            yield (
                f"llama.cpp aborts on stacks of {self.stack} frames at a width of {self.width}: its graph makes "
                f"{built} tokens per chunk, but it expects {self.tokens_per_chunk}"
            )


@graph("voxtral", modality="audio")
class Voxtral(Stacking):
    title = "Voxtral"
    markers: tuple[str, ...] = ("[BEGIN_AUDIO]",)
    placeholders = ("[BEGIN_AUDIO][AUDIO]", "[AUDIO]")
    pooling = 2

    def slots(self) -> Iterator[Slot]:
        yield from self.tower()
        yield from parts.linear("mm.a.mlp.1", "projector width", self.width * self.stack, bias=False)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width", bias=False)

    def trained_audio(self, samples: int) -> int | None:
        return self.chunks(samples) * POSITIONS // self.stack


@graph("glma", modality="audio")
class GlmAsr(Voxtral):
    """Voxtral's graph without the averaging. The final norm counts as the projector's, which also has biases."""

    title = "GLM-ASR"
    markers = ()
    pooling = 1

    @property
    def tokens_per_chunk(self) -> int:
        return POSITIONS // self.stack

    def slots(self) -> Iterator[Slot]:
        for slot in self.tower():
            yield slot._replace(required=False) if slot.name.startswith("a.post_ln.") else slot
        yield from parts.norm("mm.a.norm_pre", self.width)
        yield from parts.linear("mm.a.mlp.1", "projector width", self.width * self.stack)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width")
        yield from (Slot(name, (OUT,)) for name in FRAME_ROWS)

    def audio(self, samples: int) -> Layout:
        return Layout(((self.tokens_per_chunk + len(FRAME_ROWS)) * self.chunks(samples),))

    def trained_audio(self, samples: int) -> int | None:
        if VOXTRAL_UNAVERAGED in self.workarounds:
            return super().trained_audio(samples)
        whole, rest = divmod(min(samples, _GLM_SECONDS * self.sample_rate), CHUNK_FRAMES * HOP)
        return whole * self.tokens_per_chunk + ceil_div(rest, 2 * HOP) // self.stack


@graph("ultravox", modality="audio")
class Ultravox(Stacking):
    title = "Ultravox"
    placeholders = ("<|audio|>",)

    def slots(self) -> Iterator[Slot]:
        yield from self.tower()
        stacked, gated = self.width * self.stack, self._gated_width()
        yield from parts.norm("mm.a.norm_pre", stacked, bias=False)
        yield from parts.linear("mm.a.mlp.1", gated and 2 * gated, stacked, bias=False)
        yield from parts.norm("mm.a.norm_mid", gated, bias=False)
        yield from parts.linear("mm.a.mlp.2", OUT, gated, bias=False)

    def trained_audio(self, samples: int) -> int:
        whole, rest = divmod(max(ceil_div(samples, HOP), 2), CHUNK_FRAMES)
        return whole * ceil_div(POSITIONS, self.stack) + ceil_div(rest, 2 * self.stack)

    def _gated_width(self) -> int | None:
        return self.shape("mm.a.mlp.2.weight", 1)[0] if "mm.a.mlp.2.weight" in self.tensors else None
