"""The process that holds libmtmd. It runs as a script, on the standard library alone, to start in milliseconds.

Each message, in either direction, is one line of JSON followed by as many raw bytes as its `size` says. The first
request opens the file; each later one carries one input. Whatever the libraries print goes to standard error.
"""

import ctypes as c
import json
import os
import re
import sys
from typing import IO, Any

Pointer = c.c_void_p
EvalCallback = c.CFUNCTYPE(c.c_bool, Pointer, c.c_bool, Pointer)
MARKER = b"<__media__>"
TEXT_CHUNK = 0
F32 = 0


# These layouts hold for the one release of llama-cpp-python that the parent accepts. `rest` covers unused fields.
class ModelParams(c.Structure):
    _fields_ = (("unused", c.c_uint64 * 9), ("vocab_only", c.c_bool), ("rest", c.c_uint8 * 7))


class ContextParams(c.Structure):
    _fields_ = (
        ("use_gpu", c.c_bool),
        ("device", Pointer),
        ("print_timings", c.c_bool),
        ("n_threads", c.c_int),
        ("image_marker", c.c_char_p),
        ("media_marker", c.c_char_p),
        ("flash_attn_type", c.c_int),
        ("warmup", c.c_bool),
        ("image_min_tokens", c.c_int),
        ("image_max_tokens", c.c_int),
        ("cb_eval", EvalCallback),
        ("rest", Pointer * 4),
    )


class InputText(c.Structure):
    _fields_ = (("text", c.c_char_p), ("length", c.c_size_t), ("add_special", c.c_bool), ("parse_special", c.c_bool))


class LoaderOptions(c.Structure):
    _fields_ = (("rest", c.c_uint64 * 5),)


class Loaded(c.Structure):
    _fields_ = (("bitmap", Pointer), ("video_ctx", Pointer))


class Node(c.Structure):
    _fields_ = (
        ("type", c.c_int),
        ("buffer", Pointer),
        ("ne", c.c_int64 * 4),
        ("nb", c.c_size_t * 4),
        ("op", c.c_int),
        ("op_params", c.c_int32 * 16),
        ("flags", c.c_int32),
        ("src", Pointer * 10),
        ("view_src", Pointer),
        ("view_offs", c.c_size_t),
        ("data", Pointer),
        ("name", c.c_char * 64),
    )


# Per library, each function's result type and then its argument types.
FUNCTIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    "ggml-base": {"ggml_op_name": (c.c_char_p, c.c_int), "ggml_is_contiguous": (c.c_bool, Pointer)},
    "llama": {
        "llama_backend_init": (None,),
        "llama_model_default_params": (ModelParams,),
        "llama_model_load_from_file": (Pointer, c.c_char_p, ModelParams),
        "llama_model_get_vocab": (Pointer, Pointer),
        "llama_token_to_piece": (c.c_int32, Pointer, c.c_int32, c.c_char_p, c.c_int32, c.c_int32, c.c_bool),
    },
    "mtmd": {
        "mtmd_context_params_default": (ContextParams,),
        "mtmd_init_from_file": (Pointer, c.c_char_p, Pointer, ContextParams),
        "mtmd_support_vision": (c.c_bool, Pointer),
        "mtmd_get_audio_sample_rate": (c.c_int, Pointer),
        "mtmd_bitmap_init": (Pointer, c.c_uint32, c.c_uint32, c.c_char_p),
        "mtmd_bitmap_init_from_audio": (Pointer, c.c_size_t, c.c_char_p),
        "mtmd_bitmap_set_mergeable": (None, Pointer, c.c_bool),
        "mtmd_bitmap_set_is_video": (None, Pointer, c.c_bool),
        "mtmd_bitmap_free": (None, Pointer),
        "mtmd_bitmap_get_nx": (c.c_uint32, Pointer),
        "mtmd_bitmap_get_ny": (c.c_uint32, Pointer),
        "mtmd_bitmap_get_data": (Pointer, Pointer),
        "mtmd_bitmap_get_n_bytes": (c.c_size_t, Pointer),
        "mtmd_bitmap_is_audio": (c.c_bool, Pointer),
        "mtmd_helper_init_opt_default": (LoaderOptions,),
        "mtmd_helper_bitmap_init_from_buf": (Loaded, Pointer, c.c_char_p, c.c_size_t, c.c_bool, LoaderOptions),
        "mtmd_helper_video_free": (None, Pointer),
        "mtmd_tokenize": (c.c_int32, Pointer, Pointer, Pointer, Pointer, c.c_size_t),
        "mtmd_input_chunks_init": (Pointer,),
        "mtmd_input_chunks_size": (c.c_size_t, Pointer),
        "mtmd_input_chunks_get": (Pointer, Pointer, c.c_size_t),
        "mtmd_input_chunks_free": (None, Pointer),
        "mtmd_input_chunk_get_type": (c.c_int, Pointer),
        "mtmd_input_chunk_get_n_tokens": (c.c_size_t, Pointer),
        "mtmd_input_chunk_get_tokens_text": (c.POINTER(c.c_int32), Pointer, Pointer),
        "mtmd_encode_chunk": (c.c_int32, Pointer, Pointer),
        "mtmd_get_output_embd": (Pointer, Pointer),
    },
}


class Refused(Exception):
    """The runtime reported a failure, and left the reason in its log."""


def limit_memory(size: int | None) -> None:
    """The runtime believes every number in a file. Under a limit, an absurd one fails at once and harms nothing.

    None stands for all of the machine's memory.
    """
    if sys.platform == "linux":
        import resource

        size = size or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))


class Library:
    def __init__(self, folder: str) -> None:
        pattern = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")
        self.functions = {}
        for stem, signatures in FUNCTIONS.items():
            library = c.CDLL(os.path.join(folder, pattern.format(stem)))
            for name, (result, *arguments) in signatures.items():
                function = self.functions[name] = getattr(library, name)
                function.restype, function.argtypes = result, arguments

    def __getattr__(self, name: str) -> Any:
        return self.functions[name]


class Channel:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.requests, self.replies = requests, replies

    def receive(self) -> tuple[dict[str, Any], bytes]:
        line = self.requests.readline()
        if not line:
            os._exit(0)
        header = json.loads(line)
        return header, self.requests.read(header["size"])

    def send(self, event: str, payload: Any = b"", **fields: Any) -> None:
        self.replies.write(json.dumps({"event": event, "size": len(payload), **fields}).encode() + b"\n")
        self.replies.write(payload)
        self.replies.flush()

    def send_floats(self, event: str, address: int, shape: list[int], **fields: Any) -> None:
        size = 4
        for length in shape:
            size *= length
        self.send(event, (c.c_char * size).from_address(address), shape=shape, **fields)


class Watcher:
    """Follows the graph as it runs: notes the width of its last node, shows signs of life, and sends taps."""

    FIRST_NORM = (b"norm_w-0", b"layer_inp_normed-0", b"ln1-0")

    def __init__(self, library: Library, channel: Channel) -> None:
        self.library, self.channel = library, channel
        self.callback = EvalCallback(self.visit)
        self.width = 0
        self.begin(None)

    def begin(self, pattern: str | None) -> None:
        self.pattern = re.compile(pattern.encode()) if pattern else None
        self.awaited = {name for name in ("input", "stem") if pattern and re.fullmatch(pattern, name)}

    def visit(self, address: int, asking: bool, _: object) -> bool:
        node = Node.from_address(address)
        tapped = bool(self.pattern and self.pattern.fullmatch(node.name))
        follows_stem = "stem" in self.awaited and node.name in self.FIRST_NORM
        product = self.tapped_product(node)
        if asking:
            self.width = node.ne[0]
            if "input" in self.awaited:
                self.send_input(node)
            return tapped or follows_stem or bool(product) or b"layer_out" in node.name
        if follows_stem:
            self.send_stem(node)
        if tapped:
            self.send(node.name.decode(), node)
        if product:
            self.send(product, Node.from_address(node.src[1]))
        self.channel.send("alive")
        return True

    def tapped_product(self, node: Node) -> str | None:
        """The tap's name, if this node multiplies by a matrix whose input is wanted."""
        if not self.pattern or self.library.ggml_op_name(node.op) != b"MUL_MAT":
            return None
        name: bytes = b"into:" + Node.from_address(node.src[0]).name
        return name.decode() if self.pattern.fullmatch(name) else None

    def send_input(self, node: Node) -> None:
        """The input is a leaf, which the callback never visits: catch it before its first reader runs."""
        for source in map(Node.from_address, filter(None, node.src)):
            if source.name == b"inp_raw" and "input" in self.awaited:
                self.awaited.remove("input")
                self.send("input", source)

    def send_stem(self, node: Node) -> None:
        """What enters the first block has no common name, but it is what that block's first norm reads."""
        self.awaited.remove("stem")
        while node.src[0]:
            is_norm = self.library.ggml_op_name(node.op) in (b"NORM", b"RMS_NORM")
            node = Node.from_address(node.src[0])
            if is_norm:
                return self.send("stem", node)

    def send(self, name: str, node: Node) -> None:
        if node.type == F32 and node.data and self.library.ggml_is_contiguous(c.addressof(node)):
            self.channel.send_floats("tap", node.data, list(reversed(node.ne)), name=name)


class Session:
    def __init__(self, channel: Channel, request: dict[str, Any]) -> None:
        self.channel = channel
        self.library = lib = Library(request["libraries"])
        # Until the first graph runs: the weights, the threads' stacks, and room for preprocessing.
        self.allowance: int | None = 2 * os.path.getsize(request["file"]) + (request["threads"] << 24) + (2 << 30)
        limit_memory(self.allowance)
        self.watcher = Watcher(lib, channel)
        lib.llama_backend_init()
        model_params = lib.llama_model_default_params()
        model_params.vocab_only = True
        model = lib.llama_model_load_from_file(os.fsencode(request["text_model"]), model_params)
        if not model:
            raise Refused("could not load the stand-in text model")
        self.vocabulary = lib.llama_model_get_vocab(model)
        print(request["log_start"], file=sys.stderr, flush=True)

        params = lib.mtmd_context_params_default()
        params.use_gpu = params.print_timings = params.warmup = False
        params.n_threads, params.flash_attn_type = request["threads"], int(request["flash_attention"])
        params.media_marker, params.cb_eval = MARKER, self.watcher.callback
        self.context = lib.mtmd_init_from_file(os.fsencode(request["file"]), model, params)
        if not self.context:
            raise Refused("could not load the file")
        channel.send(
            "done", vision=lib.mtmd_support_vision(self.context), rate=lib.mtmd_get_audio_sample_rate(self.context)
        )

    def serve(self, request: dict[str, Any], data: bytes) -> None:
        lib = self.library
        limit_memory(self.allowance and self.allowance + 64 * len(data))
        if request.get("load"):
            return self.load(data)
        bitmaps, chunks = self.bitmaps(request, data), lib.mtmd_input_chunks_init()
        try:
            prompt = MARKER * len(bitmaps)
            text, array = InputText(prompt, len(prompt), False, True), (Pointer * len(bitmaps))(*bitmaps)
            if lib.mtmd_tokenize(self.context, chunks, c.byref(text), array, len(bitmaps)):
                raise Refused("could not preprocess the input")
            each = (lib.mtmd_input_chunks_get(chunks, i) for i in range(lib.mtmd_input_chunks_size(chunks)))
            layout: list[str | int] = []
            for chunk in each:
                index = sum(isinstance(part, int) for part in layout)
                encode = request["chunks"] is None or index in request["chunks"]
                layout.append(self.serve_chunk(chunk, encode, request["taps"]))
            self.channel.send("done", layout=layout)
        finally:
            lib.mtmd_input_chunks_free(chunks)
            for bitmap in bitmaps:
                lib.mtmd_bitmap_free(bitmap)

    def load(self, data: bytes) -> None:
        """Sends what llama.cpp's own loader makes of a file's bytes: pixels, samples or nothing."""
        lib = self.library
        options = lib.mtmd_helper_init_opt_default()
        loaded = lib.mtmd_helper_bitmap_init_from_buf(self.context, data, len(data), False, options)
        bitmap = loaded.bitmap
        if loaded.video_ctx:
            lib.mtmd_helper_video_free(loaded.video_ctx)
        elif bitmap and (size := lib.mtmd_bitmap_get_n_bytes(bitmap)):
            values = (c.c_char * size).from_address(lib.mtmd_bitmap_get_data(bitmap))
            if lib.mtmd_bitmap_is_audio(bitmap):
                self.channel.send("rows", values, shape=[size // 4])
            else:
                shape = [lib.mtmd_bitmap_get_ny(bitmap), lib.mtmd_bitmap_get_nx(bitmap), 3]
                self.channel.send("rows", values, shape=shape, type="uint8")
        lib.mtmd_bitmap_free(bitmap)
        self.channel.send("done")

    def bitmaps(self, request: dict[str, Any], data: bytes) -> list[int]:
        lib = self.library
        if request["modality"] == "audio":
            return [lib.mtmd_bitmap_init_from_audio(len(data) // 4, data)]
        height, width = request["shape"][-3:-1]
        step = height * width * 3
        frames = [lib.mtmd_bitmap_init(width, height, data[at : at + step]) for at in range(0, len(data), step)]
        if request["modality"] == "video":
            for frame in frames:
                lib.mtmd_bitmap_set_mergeable(frame, True)
                lib.mtmd_bitmap_set_is_video(frame, True)
        return frames

    def serve_chunk(self, chunk: int, encode: bool, taps: str | None) -> str | int:
        lib = self.library
        count = int(lib.mtmd_input_chunk_get_n_tokens(chunk))
        if lib.mtmd_input_chunk_get_type(chunk) == TEXT_CHUNK:
            tokens = lib.mtmd_input_chunk_get_tokens_text(chunk, c.byref(c.c_size_t()))
            return b"".join(map(self.piece, tokens[:count])).decode(errors="replace")
        if encode:
            self.allowance = None
            limit_memory(None)
            self.watcher.begin(taps)
            if lib.mtmd_encode_chunk(self.context, chunk):
                raise Refused("could not encode the input")
            self.channel.send_floats("rows", lib.mtmd_get_output_embd(self.context), [count, self.watcher.width])
        return count

    def piece(self, token: int) -> bytes:
        if token < 0:
            return "\N{REPLACEMENT CHARACTER}".encode()
        buffer = c.create_string_buffer(256)
        length = self.library.llama_token_to_piece(self.vocabulary, token, buffer, len(buffer), 0, True)
        return buffer.raw[:length]


def main() -> None:
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # An abort must not drop a core file in the user's folder.
    session = None
    while True:
        request, data = channel.receive()
        try:
            if session is None:
                session = Session(channel, request)
            else:
                session.serve(request, data)
        except Refused as refusal:
            channel.send("refused", reason=str(refusal))


if __name__ == "__main__":
    main()
