"""The fixed texts of a chat, learnt by running its Jinja template on sample conversations."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlmconv.conversion.provenance import latest_first
from vlmconv.sources import Checkpoint, limits
from vlmconv.text import quoted

#: Messages that no template holds by itself. The first letter tells the role.
_S, _U1, _A1, _U2, _A2, _U3 = "Sample0z", "Usample1z", "Asample2z", "Usample3z", "Asample4z", "Usample5z"
_ROLES = {"S": "system", "U": "user", "A": "assistant"}


@dataclass(frozen=True)
class ChatFormat:
    """A prompt is `opening`, the messages with these texts between them, and `cue`."""

    opening: str
    after_question: str
    after_answer: str
    cue: str
    #: What stands before and after a system message, in place of `opening`. None if that does not describe the chat.
    system: tuple[str, str] | None = None
    #: The space before a question, if an image at its start takes that space's place, as in SmolVLM.
    text_only_space: str = ""

    def prompt(self, messages: Sequence[str]) -> str:
        text = self.opening
        if self.system and messages[0] == _S:
            text, messages = _S.join(self.system), messages[1:]
        for index, message in enumerate(messages[:-1]):
            text += message + (self.after_answer if index % 2 else self.after_question)
        return text + messages[-1] + self.cue


class NoFormat(Exception):
    """The template does more than put fixed texts around the messages."""


def saved_template(checkpoint: Checkpoint) -> str | None:
    """The chat template that the model was trained with, from the file that transformers' processor prefers."""
    for files in latest_first(checkpoint):
        if files.has("chat_template.jinja"):
            text = files.content("chat_template.jinja", limits.MIB).decode("utf-8-sig", "replace")
            return text.replace("\r\n", "\n")
        for file in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
            if files.has(file) and isinstance(template := files.json(file, limits.INDEX).get("chat_template"), str):
                return template
    return None


def learn_format(template: str, tokens: Mapping[str, str]) -> ChatFormat:
    """Learn from short conversations, and test on a longer one. `tokens` has `bos_token` and `eos_token`."""
    render = _renderer(template, tokens)
    opening, after_question, after_answer, cue = _between(render([_U1, _A1, _U2], False), [_U1, _A1, _U2])
    learnt = ChatFormat(opening, after_question, after_answer, cue)
    trials = [[_U1], [_U1, _A1, _U2, _A2, _U3]]
    if any(learnt.prompt(messages) != render(messages, False) for messages in trials):
        raise NoFormat("its texts change in the course of a conversation")
    try:
        before, after, _ = _between(render([_S, _U1], False), [_S, _U1])
        with_system = replace(learnt, system=(before, after))
        if all(with_system.prompt([_S, *messages]) == render([_S, *messages], False) for messages in trials):
            learnt = with_system
    except NoFormat:
        pass
    try:
        before_text, _ = _between(render([_U1], True), [_U1])
    except NoFormat:
        return learnt
    if opening.endswith(" ") and after_answer.endswith(" ") and re.match(rf"{re.escape(opening[:-1])}\S", before_text):
        return replace(learnt, text_only_space=" ")
    return learnt


def _renderer(template: str, tokens: Mapping[str, str]) -> Callable[[Sequence[str], bool], str]:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def date(pattern: str) -> NoReturn:
        raise NoFormat("it depends on the date")

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": refuse, "strftime_now": date, **tokens}
    # transformers' own tag, which marks the answers for training and renders as a plain block.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template)

    def run(messages: Sequence[str], content: Callable[[str], Any]) -> str:
        turns = [{"role": _ROLES[text[0]], "content": content(text)} for text in messages]
        try:
            return environment.from_string(source).render(messages=turns, add_generation_prompt=True)
        except NoFormat:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise NoFormat(f"it fails with {quoted(str(error))}") from None

    def render(messages: Sequence[str], with_image: bool) -> str:
        """A template takes a message as text, as a list of parts, or as either."""
        if not with_image:
            try:
                if all(message in (text := run(messages, str)) for message in messages):
                    return text
            except NoFormat:
                pass
        return run(messages, lambda text: [{"type": "image"}] * with_image + [{"type": "text", "text": text}])

    return render


def _between(prompt: str, messages: Sequence[str]) -> list[str]:
    parts = re.split(f"({'|'.join(messages)})", prompt)
    if parts[1::2] != list(messages) or "'type': " in prompt:
        raise NoFormat("it does not give each message once, as text and in order")
    return parts[::2]
