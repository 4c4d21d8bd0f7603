"""The prompt that llama-server makes of one input and one question, by a text model's own chat template."""

from dataclasses import dataclass

from vlmconv.core.errors import FormatError
from vlmconv.core.text import printable
from vlmconv.exporting.rendering import Failure, render
from vlmconv.exporting.samples import Samples
from vlmconv.runtime.libmtmd.chat import Ends
from vlmconv.runtime.libmtmd.child.session import MARKER
from vlmconv.verification.generation.question import Question


@dataclass(frozen=True)
class ServerPrompt:
    text: str
    template: str
    #: llama-server has turned on thinking, which the template by itself leaves off.
    adds_thinking: bool


def server_prompt(question: Question, ends: Ends) -> ServerPrompt:
    """The template never sees the input, only a marker at the start of the question."""
    where = str(question.template or question.text_model.path)
    stated = question.text_model.get("tokenizer.chat_template")
    if not (template := question.template.read_text("utf-8") if question.template else stated):
        raise FormatError(
            f"{where} has no chat template, so llama.cpp would guess one. Convert it from a folder that holds the "
            "model's chat_template.jinja or chat_template.json"
        )
    off_by_default = "enable_thinking" in template and Samples(template, where).thinks_only_if_asked
    thinks = not off_by_default if question.reasoning is None else question.reasoning == "on"
    text, fault = MARKER + question.text, "it leaves out the question"
    common = {"add_generation_prompt": True, "bos_token": ends.begin, "eos_token": ends.end, "enable_thinking": thinks}
    forms = (text, [{"type": "text", "text": text}])  # Some templates take only the second.
    requests = [{"messages": [{"role": "user", "content": content}], **common} for content in forms]
    for prompt in render(template, requests, where):
        if isinstance(prompt, Failure):
            fault = printable(prompt.reason[:300])
        elif prompt.count(MARKER) == 1:
            prompt = prompt.removeprefix(ends.begin) if ends.adds_begin else prompt
            prompt = prompt.removesuffix(ends.end) if ends.adds_end else prompt
            return ServerPrompt(prompt, template, thinks and off_by_default)
    raise FormatError(f"the chat template of {where} cannot be used: {fault}")
