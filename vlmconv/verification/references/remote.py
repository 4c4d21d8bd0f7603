"""A model that only the checkpoint's own code can build. Never chosen without the user's consent."""

import inspect
import os
import re
import threading
from functools import cached_property
from typing import Any

from torch import nn

from vlmconv.core.errors import SourceError
from vlmconv.verification.references.base import Inputs, Reference, transformers_class

#: The usual names of the method that turns pixels into the text model's input.
_METHODS = ("get_image_features", "extract_feature", "encode_images")
_PART = re.compile(r"((model|transformer)\.)?\w*(vis|image|vpm|proj|mlp1|connector|resampler|align|adapter|merger)\w*")


class Remote(Reference):
    name = "the checkpoint's own code"
    tested_with = ""  # That code is the model, in whichever version it runs.

    def _load(self, auto_class: str, **options: object) -> Any:
        folder = os.path.expanduser(self.checkpoint.label)
        location, revision = (folder, None) if os.path.isdir(folder) else self._repository()
        return transformers_class(auto_class).from_pretrained(
            location, revision=revision, trust_remote_code=True, **options
        )

    def _repository(self) -> tuple[str, str]:
        for name, commit in self.checkpoint.commits.items():
            if name in self.checkpoint.label:
                return name, commit
        raise SourceError(f"to run the code of {self.checkpoint.label}, name its folder or its hub id")

    @cached_property
    def config(self) -> Any:
        return self._load("AutoConfig")

    @cached_property
    def processor(self) -> Any:
        return self._load("AutoImageProcessor", backend="pil")

    def skeleton(self) -> nn.Module:
        """Only parameters go to the meta device: foreign code computes buffers once, and has no way to redo it."""
        thread = threading.get_ident()

        def emptied(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
            ours = threading.get_ident() == thread
            return nn.Parameter(parameter.to("meta"), requires_grad=False) if ours else parameter

        auto_class = next(name for name in self.config.auto_map if name.startswith("AutoModel"))
        with nn.modules.module.register_module_parameter_registration_hook(emptied):
            model: nn.Module = transformers_class(auto_class).from_config(
                self.config, trust_remote_code=True, dtype="float32"
            )
        members = (*model.named_modules(), *model.named_parameters())
        self.parts = tuple(path for path, _ in members if _PART.fullmatch(path))
        return model.eval()

    def forward(self, inputs: Inputs) -> Any:
        method = next((getattr(self.model, name) for name in _METHODS if hasattr(self.model, name)), None)
        if method is None:
            raise SourceError(f"the model in {self.checkpoint.label} has none of the methods {', '.join(_METHODS)}")
        others = list(inspect.signature(method).parameters)[1:]
        return method(inputs["pixel_values"], **{name: inputs[name] for name in others if name in inputs})
