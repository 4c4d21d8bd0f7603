"""An mmproj, loaded beside a text model or a stub of one."""

import ctypes as c
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .channel import Channel, Refused
from .library import Library, fill, floats
from .watcher import Watcher

Request = dict[str, Any]

MARKER = "<__media__>"
_TEXT_CHUNK = 0  # In enum mtmd_input_chunk_type.
_ALL_LAYERS = 9999


def limit_memory(size: int | None) -> None:
    """The runtime trusts every size in a file. Under a limit, an absurd one fails at once and harms nothing.

    None stands for all of the machine's memory.
    """
    if sys.platform == "linux":
        import resource

        size = size or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))


class Session:
    """The methods that take a request and its bytes are what the parent can ask for; they return the reply's fields."""

    def __init__(self, channel: Channel, request: Request) -> None:
        self.channel = channel
        self.library = lib = Library(request["libraries"], request["headers"])
        self.device = None if request["device"] is None else lib.device(request["device"])
        self.watcher = Watcher(lib, channel)
        self.model = self._load_text_model(request)
        self.vocabulary = lib.llama_model_get_vocab(self.model)
        # Until the first graph runs: the weights, the threads' stacks, and room for preprocessing.
        weights = os.path.getsize(request["file"]) + os.path.getsize(request["text_model"])
        self.allowance: int | None = 2 * weights + (request["threads"] << 24) + (2 << 30)
        self.limit_memory(0)
        print(request["log_start"], file=sys.stderr, flush=True)

        if self.device:  # Builds without the field `device` read this.
            os.environ["MTMD_BACKEND_DEVICE"] = lib.ggml_backend_dev_name(self.device).decode()
        params = lib.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.media_marker = bool(self.device), request["threads"], MARKER.encode()
        fill(params, device=self.device, print_timings=False, warmup=False, cb_eval=self.watcher.address)
        fill(params, flash_attn_type=int(request["flash_attention"]))
        fewest, most = request["image_tokens"]
        fill(params, image_min_tokens=fewest or -1, image_max_tokens=most or -1)
        self.context = lib.mtmd_init_from_file(os.fsencode(request["file"]), self.model, params)
        if not self.context:
            raise Refused("could not load the file")

    def describe(self) -> Request:
        lib = self.library
        rate = lib.mtmd_get_audio_sample_rate if lib.has("mtmd_get_audio_sample_rate") else lib.mtmd_get_audio_bitrate
        return {"vision": lib.mtmd_support_vision(self.context), "rate": rate(self.context)}

    def load(self, _: Request, data: bytes) -> Request:
        """Sends what llama.cpp's own loader makes of a file's bytes: pixels, samples or nothing."""
        lib = self.library
        self.limit_memory(len(data))
        options = lib.mtmd_helper_init_opt_default() if lib.has("mtmd_helper_init_opt_default") else None
        loaded = lib.mtmd_helper_bitmap_init_from_buf(self.context, data, len(data), placeholder=False, opt=options)
        bitmap = getattr(loaded, "bitmap", loaded)
        if video := getattr(loaded, "video_ctx", None):
            lib.mtmd_helper_video_free(video)
        elif bitmap and (size := lib.mtmd_bitmap_get_n_bytes(bitmap)):
            values = c.string_at(lib.mtmd_bitmap_get_data(bitmap), size)
            if lib.mtmd_bitmap_is_audio(bitmap):
                self.channel.send("array", values, shape=[size // 4])
            else:
                shape = [lib.mtmd_bitmap_get_ny(bitmap), lib.mtmd_bitmap_get_nx(bitmap), 3]
                self.channel.send("array", values, shape=shape, type="uint8")
        lib.mtmd_bitmap_free(bitmap)
        return {}

    def encode(self, request: Request, data: bytes) -> Request:
        """Sends the embeddings of the chosen chunks of one input."""
        layout: list[str | int] = []
        with self.tokenized(request, data) as chunks:
            for chunk in chunks:
                if (tokens := self.tokens_of(chunk)) is not None:
                    layout.append(self.spell(tokens))
                    continue
                if request["chunks"] is None or sum(isinstance(part, int) for part in layout) in request["chunks"]:
                    self.send_embeddings(chunk, request["taps"])
                layout.append(self.library.mtmd_input_chunk_get_n_tokens(chunk))
        return {"layout": layout}

    def stream(self, request: Request, data: bytes) -> Request:
        """Sends the embeddings of a whole audio input, from an encoder that takes it only as a stream.

        A stream adds the last text token's embedding to each of its own. The stub's token embeddings are all zero.
        """
        lib = self.library
        self.start_graph(request["taps"])
        self.watcher.awaited.discard("input")  # No pass sees all of it.
        stream = lib.mtmd_audio_stream_init(self.context, lib.mtmd_audio_stream_params_default())
        if not stream:
            raise Refused("could not open a stream")
        width, total = lib.llama_model_n_embd_inp(self.model), 0
        try:
            if lib.mtmd_audio_stream_push(stream, data, len(data) // 4) or lib.mtmd_audio_stream_flush(stream, True):
                raise Refused("could not preprocess the input")
            while (count := lib.mtmd_audio_stream_step(stream, 0 if total else -1)) > 0:
                embeddings = floats(lib.mtmd_audio_stream_get_output_embd(stream), count * width)
                self.channel.send("array", embeddings, shape=[count, width])
                total += count
            if count < -1:
                raise Refused("could not encode the input")
        finally:
            lib.mtmd_audio_stream_free(stream)
        return {"layout": [total]}

    @contextmanager
    def tokenized(self, request: Request, data: bytes, prompt: str | None = None) -> Iterator[list[int]]:
        """The chunks of an input, alone or in a whole prompt."""
        lib = self.library
        self.limit_memory(len(data))
        bitmaps, chunks = self._bitmaps(request, data), lib.mtmd_input_chunks_init()
        try:
            spelled = (prompt or MARKER * len(bitmaps)).encode()
            text = lib.headers.struct("mtmd_input_text")(text=spelled, add_special=bool(prompt), parse_special=True)
            array = (c.c_void_p * len(bitmaps))(*bitmaps)
            if lib.mtmd_tokenize(self.context, chunks, c.byref(fill(text, text_len=len(spelled))), array, len(array)):
                raise Refused("could not preprocess the input")
            yield [lib.mtmd_input_chunks_get(chunks, index) for index in range(lib.mtmd_input_chunks_size(chunks))]
        finally:
            lib.mtmd_input_chunks_free(chunks)
            for bitmap in bitmaps:
                lib.mtmd_bitmap_free(bitmap)

    def tokens_of(self, chunk: int) -> list[int] | None:
        """None for an image or audio chunk."""
        if self.library.mtmd_input_chunk_get_type(chunk) != _TEXT_CHUNK:
            return None
        count = c.c_size_t()
        tokens = self.library.mtmd_input_chunk_get_tokens_text(chunk, c.byref(count))
        return list((c.c_int32 * count.value).from_address(tokens)) if count.value else []

    def send_embeddings(self, chunk: int, taps: str | None = None) -> None:
        lib = self.library
        self.start_graph(taps)
        if lib.mtmd_encode_chunk(self.context, chunk):
            raise Refused("could not encode the input")
        count = lib.mtmd_input_chunk_get_n_tokens(chunk)
        width = self.watcher.width or lib.llama_model_n_embd(self.model)
        self.channel.send("array", floats(lib.mtmd_get_output_embd(self.context), count * width), shape=[count, width])

    def spell(self, tokens: list[int]) -> str:
        buffer, pieces = c.create_string_buffer(256), []
        for token in tokens:
            if token < 0:
                pieces.append("\N{REPLACEMENT CHARACTER}".encode())
            else:
                length = self.library.llama_token_to_piece(self.vocabulary, token, buffer, len(buffer), 0, True)
                pieces.append(buffer.raw[:length])
        return b"".join(pieces).decode(errors="replace")

    def start_graph(self, taps: str | None) -> None:
        self.allowance = None
        self.limit_memory(0)
        self.watcher.begin(taps)

    def limit_memory(self, input_size: int) -> None:
        if not self.device:  # A driver maps more than the machine has.
            limit_memory(self.allowance and self.allowance + 64 * input_size)

    def _load_text_model(self, request: Request) -> int:
        params = self.library.llama_model_default_params()
        self._devices = (c.c_void_p * 2)(self.device)
        params.devices, params.n_gpu_layers = c.addressof(self._devices), _ALL_LAYERS if self.device else 0
        params.vocab_only = request["vocabulary_only"]
        model = self.library.llama_model_load_from_file(os.fsencode(request["text_model"]), params)
        if not model:
            raise Refused(f"could not load the text model {request['text_model']}")
        return int(model)

    def _bitmaps(self, request: Request, data: bytes) -> list[int]:
        lib = self.library
        if request["modality"] == "audio":
            return [lib.mtmd_bitmap_init_from_audio(len(data) // 4, data)]
        height, width = request["shape"][-3:-1]
        step = height * width * 3
        frames = [lib.mtmd_bitmap_init(width, height, data[at : at + step]) for at in range(0, len(data), step)]
        if request["modality"] == "video":
            for mark in filter(lib.has, ("mtmd_bitmap_set_mergeable", "mtmd_bitmap_set_is_video")):
                for frame in frames:
                    getattr(lib, mark)(frame, True)
        return frames
