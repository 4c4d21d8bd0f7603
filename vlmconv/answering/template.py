"""The prompt that llama-server makes of one input and one question, by a text model's own chat template."""

from transformers.utils.chat_template_utils import render_jinja_template

from vlmconv.errors import FormatError
from vlmconv.exporting.text_model import TextModel
from vlmconv.running.libmtmd.chat import Ends
from vlmconv.running.libmtmd.child.session import MARKER
from vlmconv.text import printable


def chat_prompt(text_model: TextModel, ends: Ends, question: str) -> str:
    """The template never sees the input, only a marker at the start of the question."""
    template = text_model.get("tokenizer.chat_template")
    if not template:
        raise FormatError(
            f"{text_model.path} has no chat template, so llama.cpp would guess one. Convert it from a folder that "
            "holds the model's chat_template.jinja or chat_template.json"
        )
    text, fault = MARKER + question, "it leaves out the question"
    for content in (text, [{"type": "text", "text": text}]):  # Some templates take only the second form.
        try:
            (prompt,), _ = render_jinja_template(
                [[{"role": "user", "content": content}]],
                chat_template=template,
                add_generation_prompt=True,
                bos_token=ends.begin,
                eos_token=ends.end,
            )
        except Exception as error:  # A template is a program, and fails in any way.
            fault = printable(str(error)[:300])
            continue
        if prompt.count(MARKER) == 1:
            prompt = prompt.removeprefix(ends.begin) if ends.adds_begin else prompt
            return str(prompt.removesuffix(ends.end) if ends.adds_end else prompt)
    raise FormatError(f"the chat template of {text_model.path} cannot be used: {fault}")
