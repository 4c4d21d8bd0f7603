"""The base of the encoders: it turns a file's tensors into layers, and knows where values can be tapped."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vlmconv.core.registry import Part
from vlmconv.projectors.graphs.pytorch import TorchGraph
from vlmconv.runtime.encoding import Taps

G = TypeVar("G", bound=TorchGraph)
M = TypeVar("M", bound=nn.Module)


class Network(Generic[G]):
    """One encoder, in float32 on one device. Its graph has been checked, so all required tensors are there and fit."""

    registered_as: ClassVar[Part] = "network"
    #: The projector types that it runs.
    projectors: ClassVar[tuple[str, ...]]
    #: What it takes: "vision", "audio" or "video".
    modality: ClassVar[str] = "vision"

    def __init__(self, graph: G, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self._inputs: dict[str, nn.Module] = {}
        self._outputs: dict[str, nn.Module] = {}
        self._seen = self._outputs["input"] = nn.Identity()
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def embed(self, media: Any) -> Tensor:
        """The embeddings for the text model, in its order; any leading axes are flattened."""
        raise NotImplementedError

    # For `build`.

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.graph.tensors

    def tensor(self, name: str, rank: int) -> Tensor:
        values = np.require(self.graph.tensors[name].numpy(), requirements="W")
        return torch.from_numpy(values).reshape(self.graph.shape(name, rank)).to(self.device)

    def fill(self, layer: M, name: str) -> M:
        """Give a layer the file's weight and bias. The shapes are the file's, in which an FFN may be padded."""
        layer.register_parameter("weight", frozen(self.tensor(f"{name}.weight", layer.get_parameter("weight").ndim)))
        biased = f"{name}.bias" in self.graph.tensors
        layer.register_parameter("bias", frozen(self.tensor(f"{name}.bias", 2).flatten()) if biased else None)
        if isinstance(layer, nn.Linear):
            self._inputs[f"into:{name}.weight"] = layer
        return layer

    def fill_all(self, module: M, prefix: str, names: Mapping[str, str]) -> M:
        """`names` leads from paths in `module` to the file's names below `prefix`."""
        for path, name in names.items():
            self.fill(module.get_submodule(path), f"{prefix}.{name}")
        return module.eval()

    def linear(self, name: str) -> nn.Module:
        """The identity if the layer is optional and absent."""
        return self.fill(nn.Linear(1, 1, device="meta"), name) if self.has(name) else nn.Identity()

    def norm(self, name: str, eps: float | None = None) -> nn.Module:
        """The identity if the layer is optional and absent."""
        if not self.has(name):
            return nn.Identity()
        (width,) = self.graph.shape(f"{name}.weight", 1)
        return self.fill(nn.LayerNorm(width, eps or self.graph.eps, device="meta"), name)

    def blocks(self, make: Callable[[], M], names: Mapping[str, str], ffn: str = "mlp") -> list[M]:
        """The tower's blocks, each made by `make`."""
        blocks = [
            self.fill_all(weightless(make), f"{self.graph.prefix}.blk.{index}", names)
            for index in range(self.graph.blocks)
        ]
        self.watch(blocks, ffn)
        return blocks

    def watch(self, blocks: Sequence[nn.Module], ffn: str = "mlp") -> None:
        """Offer the taps of these blocks. `ffn` is the path of the part that reads the second norm."""
        self._inputs["stem"] = blocks[0]
        for index, block in enumerate(blocks):
            self._inputs[f"ffn_inp_normed-{index}"] = block.get_submodule(ffn)
            self._outputs[f"layer_out-{index}"] = block

    # For `embed`.

    def enter(self, values: Any) -> Tensor:
        """Move the preprocessed input to the device."""
        entered: Tensor = self._seen(torch.as_tensor(values, dtype=torch.float32, device=self.device))
        return entered

    @contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        def send(name: str, values: Any) -> None:
            first = values[0] if isinstance(values, tuple) else values
            taps.receive(name, first.to("cpu", copy=True).numpy())

        def entering(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            send(name, (*args, *kwargs.values()))

        def leaving(name: str, _: nn.Module, __: object, output: Any) -> None:
            send(name, output)

        wanted = re.compile(taps.pattern).fullmatch
        with ExitStack() as hooks:
            for name in filter(wanted, self._inputs):
                hook = self._inputs[name].register_forward_pre_hook(partial(entering, name), with_kwargs=True)
                hooks.enter_context(hook)
            for name in filter(wanted, self._outputs):
                hooks.enter_context(self._outputs[name].register_forward_hook(partial(leaving, name)))
            yield


def weightless(make: Callable[[], M]) -> M:
    """A module that takes no memory until it is filled."""
    with torch.device("meta"):
        return make().eval()


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)
