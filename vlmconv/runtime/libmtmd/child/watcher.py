"""Follows an encoder's graph as it runs: notes the width of its last node, shows signs of life, and sends taps."""

import ctypes as c
import math
import re
from typing import Any

from .channel import Channel
from .library import Library

_Callback = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_bool, c.c_void_p)
_F32 = 0  # In enum ggml_type.
_FIRST_NORM = (b"norm_w-0", b"layer_inp_normed-0", b"ln1-0")
#: A device works on a copy, whose name is like `CUDA0#inp_raw#0`.
_INPUT = re.compile(rb"([^#]+#)?inp_raw(#\d+)?")


class Watcher:
    def __init__(self, library: Library, channel: Channel) -> None:
        self.library, self.channel = library, channel
        self.node_at = library.headers.struct("ggml_tensor").from_address
        self._callback = _Callback(self.visit)
        self.address = c.cast(self._callback, c.c_void_p)
        #: Stays 0 in a build that calls nothing back.
        self.width = 0
        self.begin(None)

    def begin(self, pattern: str | None) -> None:
        self.pattern = re.compile(pattern.encode()) if pattern else None
        self.awaited = {name for name in ("input", "stem") if pattern and re.fullmatch(pattern, name)}

    def visit(self, address: int, asking: bool, _: object) -> bool:
        node = self.node_at(address)
        tapped = bool(self.pattern and self.pattern.fullmatch(node.name))
        # A projector's queries may pass their own first norm before the input is read.
        follows_stem = self.awaited == {"stem"} and node.name in _FIRST_NORM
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
            self.send(product, self.node_at(node.src[1]))
        self.channel.send("alive")
        return True

    def tapped_product(self, node: Any) -> str | None:
        """The tap's name, if this node multiplies by a matrix whose input is wanted."""
        if not self.pattern or self.library.ggml_op_name(node.op) != b"MUL_MAT":
            return None
        name: bytes = b"into:" + self.node_at(node.src[0]).name
        return name.decode() if self.pattern.fullmatch(name) else None

    def send_input(self, node: Any) -> None:
        """The input is a leaf, which the callback never visits: catch it before its first reader runs."""
        for source in map(self.node_at, filter(None, node.src)):
            if _INPUT.fullmatch(source.name) and "input" in self.awaited:
                self.awaited.remove("input")
                self.send("input", source)

    def send_stem(self, node: Any) -> None:
        """What enters the first block has no common name, but it is what that block's first norm reads."""
        self.awaited.remove("stem")
        while node.src[0]:
            is_norm = self.library.ggml_op_name(node.op) in (b"NORM", b"RMS_NORM")
            node = self.node_at(node.src[0])
            if is_norm:
                return self.send("stem", node)

    def send(self, name: str, node: Any) -> None:
        address = c.addressof(node)
        if node.type == _F32 and node.data and self.library.ggml_is_contiguous(address):
            values = c.create_string_buffer(4 * math.prod(node.ne))
            self.library.ggml_backend_tensor_get(address, values, 0, len(values))
            self.channel.send("tap", values, shape=list(reversed(node.ne)), name=name)
