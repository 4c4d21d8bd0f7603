"""The whole original model in transformers, in float32."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import PIL.Image
import torch
import transformers

from vlmconv.core.errors import RunError, SourceError
from vlmconv.core.tensor import Floats
from vlmconv.core.text import quoted, size_text
from vlmconv.exporting.rendering import render
from vlmconv.runtime.media import Media, Sound, Video
from vlmconv.sources import limits
from vlmconv.verification.generation.memory import available_memory
from vlmconv.verification.generation.prompts import EMBEDDING
from vlmconv.verification.references.base import Reference, plain_settings, transformers_class
from vlmconv.verification.references.loading import load_weights, restore_buffers
from vlmconv.writing.temporary import temporary_folder

_TOKENIZER_FILE = re.compile(r".*(token|vocab|merges|template|processor|tekken).*\.(json|txt|model|jinja)")
_LARGEST_TOKENIZER = 256 * limits.MIB


@dataclass(frozen=True, eq=False)
class Reply:
    #: With `EMBEDDING` for each embedding of the image or audio.
    prompt: list[int]
    tokens: list[int]
    text: str
    #: Those that chose each token.
    logits: Floats


class Original:
    """Nothing large is loaded before the first reply. `references` supply the checkpoint and its preprocessors."""

    def __init__(self, references: Mapping[str, Reference]) -> None:
        self._references, self._first = references, next(iter(references.values()))
        self._checkpoint = self._first.checkpoint
        settings = plain_settings(self._checkpoint.config().data)
        classes = (getattr(transformers, str(name), None) for name in settings.get("architectures") or ())
        self._class: Any = next((cls for cls in classes if hasattr(cls, "generate")), None)
        if self._class is None or not self._class.config_class.sub_configs:
            raise SourceError(
                f"transformers cannot run the whole of {self._checkpoint.label} (architectures: "
                f"{quoted(settings.get('architectures'))}), so there are no answers to compare with. If the model is "
                "also published in transformers' own layout, name that as --source"
            )
        self._config = self._class.config_class.from_dict(settings)
        with torch.device("meta"):
            self._skeleton = self._class(self._config).eval().requires_grad_(False)
        self._check_memory()
        self._processor = self._load_processor()

    @property
    def template(self) -> str:
        template = self._processor.chat_template
        return str(template.get("default", "") if isinstance(template, Mapping) else template)

    def reply(self, media: Media, question: str, most: int) -> Reply:
        """The likeliest token at each step, until one ends the answer or there are `most`."""
        assert not isinstance(media, Video)
        kind = "audio" if isinstance(media, Sound) else "image"
        value = media.samples if isinstance(media, Sound) else PIL.Image.fromarray(media.pixels)
        turn = {"role": "user", "content": [{"type": kind, kind: value}, {"type": "text", "text": question}]}
        # transformers sets no limit on a template, so it first runs where there is one.
        bare = {**turn, "content": [{"type": kind}, turn["content"][1]]}
        render(self.template, [{"messages": [bare], "add_generation_prompt": True}], self._checkpoint.label)
        inputs = self._processor.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        greedy = transformers.GenerationConfig(
            max_new_tokens=most,
            do_sample=False,
            eos_token_id=self._stop_tokens(),
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        result = self._model.generate(**inputs, generation_config=greedy)
        prompt, placeholder = inputs["input_ids"][0].tolist(), getattr(self._config, f"{kind}_token_id")
        tokens = result.sequences[0, len(prompt) :].tolist()
        text = self._processor.tokenizer.decode([token for token in tokens if token not in self._stop_tokens()])
        marked = [EMBEDDING if token == placeholder else token for token in prompt]
        return Reply(marked, tokens, text, torch.cat(result.logits).numpy())

    def logits(self, prompt: Sequence[int], answer: Sequence[int]) -> Floats:
        """For text alone: row i holds the logits after the prompt and the first i tokens of `answer`."""
        ids = torch.tensor([[*prompt, *answer[:-1]]])
        logits: Floats = self._model(input_ids=ids).logits[0, -len(answer) :].numpy()
        return logits

    def spell(self, tokens: Sequence[int]) -> str:
        return str(self._processor.tokenizer.decode(tokens))

    @cached_property
    def _model(self) -> Any:
        model = self._skeleton
        parts = list({name.partition(".")[0] for name in model.state_dict()})
        tied = "|".join(f"^{re.escape(name)}$" for name in model.all_tied_weights_keys) or "(?!)"
        restore_buffers(model, parts)
        load_weights(model, parts, self._checkpoint, self._checkpoint.tensors, tied, resident=True)
        for name, source in model.all_tied_weights_keys.items():
            if model.get_parameter(name).is_meta:
                module, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(module), attribute, model.get_parameter(source))
        return model

    def _check_memory(self) -> None:
        needed, available = 4 * self._skeleton.num_parameters(), available_memory()
        if needed > available:
            raise RunError(
                f"{self._checkpoint.label} will not fit in memory: it takes {size_text(needed)} in float32, and "
                f"{size_text(available)} are available. Without --text-model, `verify` needs only the encoder"
            )

    def _stop_tokens(self) -> list[int]:
        stated = self._checkpoint.document("generation_config.json").data.get("eos_token_id")
        tokens = [*(stated if isinstance(stated, list) else [stated]), self._processor.tokenizer.eos_token_id]
        return [token for token in tokens if token is not None]

    def _load_processor(self) -> Any:
        named = self._first.chat_processor_class
        cls = transformers_class(named) if named else transformers.PROCESSOR_MAPPING[type(self._config)]
        # The references' preprocessors follow --set and --base. Video needs torchvision, and is never asked for.
        given: dict[str, Any] = {"video_processor": SimpleNamespace()}
        for modality, attribute in (("vision", "image_processor"), ("audio", "feature_extractor")):
            if modality in self._references:
                given[attribute] = self._references[modality].processor
        lenient = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
        subclass: Any = type(cls.__name__, (cls,), lenient)
        with temporary_folder(Path(tempfile.gettempdir())) as folder:
            self._config.save_pretrained(folder)
            for files in reversed(self._checkpoint.folders):
                for name in filter(_TOKENIZER_FILE.fullmatch, files.names):
                    (folder / name).write_bytes(files.content(name, _LARGEST_TOKENIZER))
            processor = subclass.from_pretrained(
                folder, trust_remote_code=False, **{key: given[key] for key in cls.get_attributes() if key in given}
            )
        processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
        if not processor.chat_template:
            raise SourceError(f"{self._checkpoint.label} has no chat template; name a model that has it with --base")
        return processor
