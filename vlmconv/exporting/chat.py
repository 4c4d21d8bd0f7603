"""How the fine-tune was prompted and sampled: its chat template, system prompt, end token and generation settings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.files import decode_text
from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted
from vlmconv.exporting.needs import END_TOKEN
from vlmconv.exporting.samples import Samples
from vlmconv.exporting.text_model import TextModel
from vlmconv.mmproj.metadata import Metadata, Value, f32, i32, string, strings
from vlmconv.sources import Checkpoint, limits
from vlmconv.sources.files import Files
from vlmconv.sources.jsonfile import not_unicode
from vlmconv.sources.training_args import swift_arguments
from vlmconv.text_models.vocabularies.tokenizer import token_text

_TEMPLATE_KEY, _NAMED_TEMPLATES = "tokenizer.chat_template", "additional_chat_templates"
#: transformers' settings, each with its key under `general.sampling.` and its default while sampling.
_SAMPLING = {"temperature": ("temp", 1.0), "top_k": ("top_k", 50), "top_p": ("top_p", 1.0), "min_p": ("min_p", 0.0)}


@dataclass(frozen=True)
class Chat:
    #: Of the default template, which holds the system prompt. None if the source has no usable one.
    samples: Samples | None
    #: The other templates by name, such as "tool_use".
    named_templates: Mapping[str, str]
    system_prompt: str | None
    sampling: Metadata
    #: Set if the fine-tune ends an answer with another token than its base, or has no base.
    end_token: str | None

    @property
    def metadata(self) -> Metadata:
        """The keys for a text GGUF."""
        keys = dict(self.sampling)
        if self.samples:
            keys[_TEMPLATE_KEY] = string(self.samples.template)
        if self.named_templates:
            keys |= {f"{_TEMPLATE_KEY}.{name}": string(text) for name, text in self.named_templates.items()}
            keys["tokenizer.chat_templates"] = strings(sorted(self.named_templates))
        return keys

    def template_beside(self, model: TextModel) -> str | None:
        """The template, unless the GGUF holds the same."""
        is_other = self.samples and self.samples.template.strip() != (model.chat_template or "").strip()
        return self.samples.template if self.samples and is_other else None

    def overrides(self, model: TextModel) -> dict[str, float]:
        """The settings that the GGUF lacks or has otherwise, by their keys."""
        stored = model.files[0].metadata
        found = {key: value.plain() for key, value in self.sampling.items() if stored.get(key) != value}
        if self.end_token in model.tokens and self.end_token not in (model.token("eos"), model.token("eot")):
            found[END_TOKEN] = model.tokens.index(self.end_token)
        return found


def read_chat(checkpoint: Checkpoint, findings: Findings, fallback: TextModel | None = None) -> Chat:
    """Each part is the fine-tune's, or else its base's. `fallback` supplies a template where neither has one."""
    samples, named = _usable_template(checkpoint, findings)
    if samples is None and fallback and fallback.chat_template:
        samples = Samples(fallback.chat_template, str(fallback.path))
    swift, _ = swift_arguments(checkpoint.folders)
    system = swift["system"] if isinstance(swift.get("system"), str) and swift["system"] else None
    if system and re.fullmatch(r".*\.txt", system):
        findings.problem("args.json names a file in place of ms-swift's system prompt. Put that file's text there")
    if preamble := _preamble(samples, system, swift.get("enable_thinking"), findings):
        assert samples
        samples = Samples(preamble + samples.template, checkpoint.label)
        named = {name: preamble + text for name, text in named.items()}
    return Chat(samples, named, system, _sampling(checkpoint, findings), _end_token(checkpoint))


def _usable_template(checkpoint: Checkpoint, findings: Findings) -> tuple[Samples | None, dict[str, str]]:
    for files in checkpoint.folders:
        for file, templates in _saved_templates(files):
            samples = Samples(templates.pop("default"), files.where(file))
            if fault := samples.syntax_error:
                raise SourceError(
                    f"the chat template in {files.where(file)} is not valid Jinja: {quoted(fault, 200)}. Fix it, or "
                    "replace it with the model's published template"
                )
            if not samples.drops_the_input:
                return samples, templates
            findings.note(
                f"the chat template in {files.where(file)} was not used: it leaves out the user's text, in which "
                "llama-server marks the place of an image or audio"
            )
    return None, {}


def _saved_templates(files: Files) -> Iterator[tuple[str, dict[str, str]]]:
    """Each file with its templates by name, in the order that transformers' processor prefers."""

    def text(file: str) -> str:
        try:
            return re.sub(r"\r\n?", "\n", decode_text(files.content(file, limits.MIB)))
        except UnicodeDecodeError as error:
            raise not_unicode(files.where(file), error) from None

    if files.has("chat_template.jinja"):
        paths = files.within(_NAMED_TEMPLATES).names if files.holds(_NAMED_TEMPLATES) else ()
        others = {name[:-6]: text(f"{_NAMED_TEMPLATES}/{name}") for name in paths if name.endswith(".jinja")}
        yield "chat_template.jinja", _by_name(others | {"default": text("chat_template.jinja")})
    for file in filter(files.has, ("chat_template.json", "processor_config.json", "tokenizer_config.json")):
        if "default" in (templates := _by_name(files.json(file, limits.INDEX).get("chat_template"))):
            yield file, templates


def _by_name(stated: Any) -> dict[str, str]:
    """A template is saved as text, as a mapping, or as a list of objects with `name` and `template`."""
    if isinstance(stated, list):
        stated = {str(each.get("name")): each.get("template") for each in stated if isinstance(each, Mapping)}
    named = stated if isinstance(stated, Mapping) else {"default": stated}
    return {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in named.items() if isinstance(text, str)}


def _preamble(samples: Samples | None, system: str | None, thinking: object, findings: Findings) -> str:
    """Jinja that gives a template ms-swift's defaults, so that every server has them and a request can replace them."""
    lines = []
    if samples and isinstance(thinking, bool) and "enable_thinking" in samples.template:
        lines.append(f"{{% if enable_thinking is not defined %}}{{% set enable_thinking = {str(thinking).lower()} %}}")
    if system and samples and samples.system_form:
        escaped = system.translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("\r"): "\\r"})
        content = f'"{escaped}"' if samples.system_form == "text" else f'[{{"type": "text", "text": "{escaped}"}}]'
        lines.append(
            '{% if messages and messages[0]["role"] not in ["system", "developer"] %}'
            f'{{% set messages = [{{"role": "system", "content": {content}}}] + messages %}}'
        )
    elif system:
        findings.problem(
            f"ms-swift trained with the system prompt {quoted(system)}, but there is no chat template that takes "
            "one. Save one that does as chat_template.jinja beside args.json"
        )
    return "".join(f"{line}{{% endif %}}\n" for line in lines)


def _sampling(checkpoint: Checkpoint, findings: Findings) -> dict[str, Value]:
    """What `generate` does by default. Without a generation config, the server's own defaults stay."""
    document = checkpoint.document("generation_config.json")
    if not document.found:
        return {}
    stated = {key: value for key in (*_SAMPLING, "repetition_penalty") if (value := document.data.get(key)) is not None}
    for key, value in stated.items():
        if type(value) not in (int, float) or not -1 <= value < 2**31:
            findings.problem(f"generation_config.json: {key} is {quoted(value)}, but must be a number from 0 up")
            return {}
    values = {"penalty_repeat": stated.get("repetition_penalty", 1.0)}
    do_sample = document.data.get("do_sample")
    if do_sample or (do_sample is None and stated.keys() & _SAMPLING.keys()):
        values |= {name: stated.get(key, default) for key, (name, default) in _SAMPLING.items()}
    else:
        values["temp"] = 0.0
    return {f"general.sampling.{name}": (i32 if name == "top_k" else f32)(value) for name, value in values.items()}


def _end_token(checkpoint: Checkpoint) -> str | None:
    """Publishers often give a GGUF a better end token than the base's config has, so only a changed one counts."""
    file = "tokenizer_config.json"
    stated = (files.json(file, limits.INDEX).get("eos_token") for files in checkpoint.folders if files.has(file))
    tokens = list(filter(None, map(token_text, stated)))
    return tokens[0] if tokens and (len(tokens) == 1 or tokens[0] != tokens[-1]) else None
