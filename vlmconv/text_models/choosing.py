"""Finds the text model in a checkpoint's config and tensor names, and the converter for it."""

import re
from collections.abc import Callable

from vlmconv.core.config import Config, Document, SettingsLog
from vlmconv.core.discovery import import_all
from vlmconv.core.errors import PlanError
from vlmconv.core.findings import Findings
from vlmconv.core.text import printable, quoted
from vlmconv.sources import Checkpoint
from vlmconv.sources.discovery import MISTRAL_CONFIG
from vlmconv.sources.names import sounds_like_encoder
from vlmconv.text_models.converter import CONVERTERS, TextConverter

#: What canonical names keep of the modules that some models put around their text model.
_WRAPPER = re.compile(r"(?:text_model|llm|lfm|mm_whisper_embeddings(?=\.tok_))\.(?:model\.)?")
#: The original LLaVA has one `model_type` for all its text models.
_ORIGINAL_LLAVA = re.compile(r"Llava(\w+)ForCausalLM")
_SECTIONS = ("text_config", "llm_config", "language_config", "")


def converters() -> list[type[TextConverter]]:
    import_all(__name__.rpartition(".")[0])
    return CONVERTERS


def text_name(name: str) -> str:
    """A canonical name as the tables have it."""
    wrapper = _WRAPPER.match(name)
    return name[wrapper.end() :] if wrapper else name


def architecture_of(checkpoint: Checkpoint) -> str | None:
    """The `general.architecture` that vlmconv writes for this text model, if it writes it."""
    chosen = _chosen(*_configs(checkpoint.config(), SettingsLog(Findings())))
    return chosen.architecture if chosen else None


def architectures_for(checkpoint: Checkpoint) -> tuple[str, ...]:
    """All that a GGUF of this text model may have, whoever wrote it. Empty if the model is not known."""
    model, text = _configs(checkpoint.config(), SettingsLog(Findings()))
    if (model_type := _model_type(model, text)) in ("minicpmv", "minicpmo"):
        return ()
    return tuple(sorted({each.architecture for each in converters() if model_type in each.model_types}))


def stored_names(config: Document) -> Callable[[str], str | None]:
    """Gives the same for a text tensor's stored name and for the one in memory, in a model where the two differ."""
    model, text = _configs(config, SettingsLog(Findings()))
    renamed = chosen.renamed_on_loading if (chosen := _chosen(model, text)) else {}

    def stored(name: str) -> str | None:
        if not renamed or sounds_like_encoder(name):
            return None
        ending = next((ending for ending in renamed if name.endswith(ending)), "")
        return text_name(name).removesuffix(ending) + renamed.get(ending, "")

    return stored


def choose(checkpoint: Checkpoint, reading: SettingsLog) -> TextConverter:
    model, text = _configs(checkpoint.config(), reading)
    if chosen := _chosen(model, text):
        return chosen(checkpoint, model, text)
    known = ", ".join(sorted({each.architecture for each in converters() if not each.lora_only}))
    problem = (
        f"vlmconv does not write a text model of type {quoted(_model_type(model, text))}, only {known}. Add "
        "--llama-cpp DIR to use the converter in a clone of llama.cpp, or --no-text-model for the mmproj alone"
    )
    raise PlanError(printable(checkpoint.label), [problem])


def _chosen(model: Config, text: Config) -> type[TextConverter] | None:
    fitting = (each for each in converters() if _model_type(model, text) in each.model_types and not each.lora_only)
    return next((each for each in fitting if each.accepts(model, text)), None)


def _configs(config: Document, reading: SettingsLog) -> tuple[Config, Config]:
    model = Config(config, reading).section("thinker_config", "")
    return model, model.section(*_SECTIONS)


def _model_type(model: Config, text: Config) -> str:
    if text.document.file == MISTRAL_CONFIG:
        return "mistral"
    stated = text.get("model_type")
    if stated == "llava" and (original := _ORIGINAL_LLAVA.search(str(text.get("architectures")))):
        return f"llava_{original[1].lower()}"
    if stated is None and text.prefix != model.prefix:  # The whole model's class then chooses, and LLaVA's takes Llama.
        stated = model.get("model_type")
    return str(stated).removesuffix("_text")
