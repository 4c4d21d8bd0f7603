"""Ollama's Modelfile. From 0.30 on Ollama runs llama-server; before that, a llama.cpp of December 2025."""

from collections.abc import Sequence
from pathlib import Path

from vlmconv.core.findings import Findings
from vlmconv.exporting.chat import Chat
from vlmconv.exporting.folder import Staging
from vlmconv.exporting.go_template import go_template, is_plain
from vlmconv.exporting.layout import MODELFILE, ExportedFolder, ollama_copy
from vlmconv.exporting.needs import SAMPLING, Needs
from vlmconv.exporting.samples import NoFormat
from vlmconv.exporting.text_model import TextModel
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.metadata import u32
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.graphs import Graph
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS, Dynamic

_WITH_LLAMA_SERVER = "0.30.0"
#: What Ollama 0.24 runs with a separate mmproj. It knows Qwen3-VL too, and aborts on it.
_OLD_PROJECTORS = {
    "cogvlm", "gemma3", "glm4v", "idefics3", "internvl", "janus_pro", "kimivl", "lfm2", "lightonocr", "llama4", "mlp",
    "pixtral", "qwen2.5o", "qwen2.5vl_merger", "qwen2vl_merger", "resampler",
}  # fmt: skip
_OLD_ARCHITECTURES = {
    "cogvlm", "deepseek2", "gemma3", "glm4", "glm4moe", "internlm2", "lfm2", "llama", "llama4", "minicpm", "mistral3",
    "phi3", "qwen2", "qwen2vl", "qwen3", "qwen3moe",
}  # fmt: skip
#: For these architectures, Ollama always passes llama-server `--image-min-tokens` with this value.
_FORCED_ARCHITECTURES, _FORCED_TOKENS = ("qwen2vl", "qwen3vl", "qwen3vlmoe"), 1024
#: For these it renders the prompt with code of its own, whatever the templates say.
_OWN_RENDERER = ("gemma4",)


def write_modelfile(
    staging: Staging, folder: ExportedFolder, model: TextModel, chat: Chat, needs: Needs, findings: Findings
) -> None:
    """Writes nothing, and says why, if Ollama would not run the folder as the fine-tune."""
    if folder.text_lora:
        findings.note("there is no Modelfile, as Ollama loads no LoRA file. Export without --text-model for one")
        return
    try:
        template = [_template_line(model, chat, findings)]
    except NoFormat as reason:
        if folder.template:
            findings.warn(
                "there is no Modelfile: the text GGUF lacks the fine-tune's chat template, and no Go template can be "
                f"derived from that, as {reason}. Export without --text-model and --llama-cpp for one"
            )
            return
        template = []
    if folder.template and any(word in (model.chat_template or "") for word in ("tool", "think")):
        findings.warn(
            "Ollama prefers the text GGUF's chat template to the fine-tune's in the Modelfile, as it has tools or "
            "thinking. Start Ollama's server with OLLAMA_GO_TEMPLATE=1, or export without --text-model"
        )
    mmproj = _loadable_mmproj(staging, folder.mmproj, needs.graphs[0], model, findings)
    lines = [f"FROM ./{name}" for name in (*(file.path.name for file in model.files), mmproj)]
    if not template or not _runs_on_old_ollama(model, needs.graphs):
        lines.append(f"REQUIRES {_WITH_LLAMA_SERVER}")
    lines += [*template, *_system_lines(model, chat, findings), *_parameter_lines(model, needs)]
    staging.write(MODELFILE, "\n".join([*lines, ""]))


def _runs_on_old_ollama(model: TextModel, graphs: Sequence[Graph]) -> bool:
    is_known = model.architecture in _OLD_ARCHITECTURES and graphs[0].projector in _OLD_PROJECTORS
    return is_known and graphs[0].modality == "vision" and len(model.files) == 1


def _template_line(model: TextModel, chat: Chat, findings: Findings) -> str:
    if chat.samples is None:
        raise NoFormat("there is none")
    learnt = chat.samples.chat_format(model.template_tokens)
    if learnt.system is None:
        findings.warn("the Modelfile's TEMPLATE leaves out system messages, which have no fixed place in this chat")
    return f'TEMPLATE """{go_template(learnt, model.token("bos") if model.adds_bos else "")}"""'


def _system_lines(model: TextModel, chat: Chat, findings: Findings) -> list[str]:
    """Elsewhere the templates hold the system prompt."""
    if model.architecture not in _OWN_RENDERER:
        return []
    findings.note(f"Ollama renders the prompts of {model.architecture} itself, and ignores a changed chat template")
    if chat.system_prompt and ('"""' in chat.system_prompt or chat.system_prompt.endswith('"')):
        findings.warn("a Modelfile cannot hold the quotes of this system prompt; send it with each request to Ollama")
        return []
    return [f'SYSTEM """{chat.system_prompt}"""'] if chat.system_prompt else []


def _parameter_lines(model: TextModel, needs: Needs) -> list[str]:
    """Ollama reads no sampling from a GGUF, and older releases penalize repeats by default."""
    stored = {key: value.plain() for key, value in model.files[0].metadata.items() if key in SAMPLING}
    sampling = {"general.sampling.penalty_repeat": 1.0, **stored, **needs.overrides}
    values = {"num_ctx": needs.context, "num_batch": needs.batch}
    values |= {name: sampling.get(key) for key, (_, name) in SAMPLING.items()}
    lines = [f"PARAMETER {name} {value}" for name, value in values.items() if isinstance(value, int | float)]
    return lines + [f'PARAMETER stop "{stop}"' for stop in needs.stops if is_plain(stop)]


def _loadable_mmproj(staging: Staging, mmproj: Path, graph: Graph, model: TextModel, findings: Findings) -> str:
    """The name of an mmproj whose upper pixel limit is not below Ollama's forced lower one, which would not load."""
    if model.architecture not in _FORCED_ARCHITECTURES or not isinstance(graph, Dynamic):
        return mmproj.name
    forced, limits = _FORCED_TOKENS * graph.step**2, graph.stated_limits("image_min_pixels", "image_max_pixels")
    if limits is None or limits[1] >= forced:
        findings.note(f"Ollama enlarges this model's smaller images to {_FORCED_TOKENS:,} tokens, unlike training")
        return mmproj.name
    file, name = read_mmproj(mmproj), ollama_copy(mmproj.name)
    keys = {"clip.vision.image_max_pixels": u32(forced), **dict(zip(TRAINED_IMAGE_KEYS, map(u32, limits), strict=True))}
    entries = [Entry(key, tensor.type, "", tensor) for key, tensor in file.tensors.items()]
    header = Contents({**file.metadata, **keys}, tuple(entries)).header()
    staging.copy(mmproj, name, header=header, start=min(tensor.offset for tensor in file.tensors.values()))
    findings.warn(
        f"Ollama gives every image {_FORCED_TOKENS:,} tokens, where training allowed {limits[1] // graph.step**2:,}, "
        f"so its answers may differ. {name} has the higher limit that it needs to load; `vlmconv serve` keeps the "
        "model's own"
    )
    return name
