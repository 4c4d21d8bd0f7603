"""What a chat template does, learnt by running it on sample conversations."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vlmconv.core.text import quoted
from vlmconv.exporting.rendering import Failure, render

#: Messages that no template holds by itself. The first letter tells the role.
_S, _U1, _A1, _U2, _A2, _U3 = "Sample0z", "Usample1z", "Asample2z", "Usample3z", "Asample4z", "Usample5z"
_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_SHORT, _LONG = (_U1,), (_U1, _A1, _U2, _A2, _U3)
_CONVERSATIONS: Sequence[tuple[str, ...]] = (_SHORT, (_U1, _A1, _U2), _LONG, (_S, *_SHORT), (_S, *_LONG))
#: Placeholders for the tokens, so that a template is run once, before the vocabulary is known.
_TOKENS = {"bos_token": "<Bsample6z>", "eos_token": "<Esample7z>"}
#: Further variables, each tried on one question.
_VARIANTS: dict[str, dict[str, object]] = {
    "thinking": {"enable_thinking": True},
    "not thinking": {"enable_thinking": False},
    "another day": {"now": "2022-02-22"},
}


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


class Samples:
    """A template's prompts for the sample conversations. `where` names its file."""

    def __init__(self, template: str, where: str) -> None:
        cases = [(messages, "") for messages in _CONVERSATIONS] + [(_SHORT, name) for name in _VARIANTS]
        keys = [(*case, form) for case in cases for form in ("text", "parts")] + [(_SHORT, "", "image")]
        self.template = template
        self._prompts = dict(zip(keys, render(template, [_variables(*key) for key in keys], where), strict=True))

    @property
    def syntax_error(self) -> str | None:
        first = next(iter(self._prompts.values()))
        return first.reason if isinstance(first, Failure) and first.is_syntax else None

    @property
    def drops_the_input(self) -> bool:
        """Whether it runs and leaves out the user's text, in which llama-server marks the place of each input."""
        prompts = [self._prompts[_SHORT, "", form] for form in ("text", "parts")]
        rendered = [prompt for prompt in prompts if isinstance(prompt, str)]
        return bool(rendered) and not any(_U1 in prompt for prompt in rendered)

    @property
    def thinks_only_if_asked(self) -> bool:
        """Whether the template has a switch for reasoning that is off by default. llama-server turns it on."""
        default, off, on = (self._best(_SHORT, variant) for variant in ("", "not thinking", "thinking"))
        return default == off != on

    @property
    def system_form(self) -> str | None:
        """Whether a system message's content is "text" or "parts"; None if the prompt holds neither."""
        return next((form for form in ("text", "parts") if self._holds((_S, _U1), "", form)), None)

    def chat_format(self, tokens: Mapping[str, str]) -> ChatFormat:
        """Learn from short conversations, and test on a longer one. `tokens` has `bos_token` and `eos_token`."""

        def filled(prompt: str | Failure) -> str:
            if isinstance(prompt, Failure):
                raise NoFormat(f"it fails with {quoted(prompt.reason)}")
            for name, placeholder in _TOKENS.items():
                prompt = prompt.replace(placeholder, tokens[name])
            return prompt

        def texts(*messages: str) -> list[str]:
            return _between(filled(self._best(messages)), messages)

        def explains(chat: ChatFormat, *first: str) -> bool:
            trials = [(*first, *messages) for messages in (_SHORT, _LONG)]
            return all(chat.prompt(messages) == filled(self._best(messages)) for messages in trials)

        if self._best(_SHORT) != self._best(_SHORT, "another day"):
            raise NoFormat("it depends on the date")
        opening, after_question, after_answer, cue = texts(_U1, _A1, _U2)
        learnt = ChatFormat(opening, after_question, after_answer, cue)
        if not explains(learnt):
            raise NoFormat("its texts change in the course of a conversation")
        with suppress(NoFormat):
            before, after, _ = texts(_S, _U1)
            if explains(with_system := replace(learnt, system=(before, after)), _S):
                learnt = with_system
        with suppress(NoFormat):
            before_text, _ = _between(filled(self._prompts[_SHORT, "", "image"]), _SHORT)
            ends_in_space = opening.endswith(" ") and after_answer.endswith(" ")
            if ends_in_space and re.match(rf"{re.escape(opening[:-1])}\S", before_text):
                learnt = replace(learnt, text_only_space=" ")
        return learnt

    def _best(self, messages: tuple[str, ...], variant: str = "") -> str | Failure:
        """A template takes a message as text, as a list of parts, or as either."""
        return self._prompts[messages, variant, "text" if self._holds(messages, variant, "text") else "parts"]

    def _holds(self, messages: tuple[str, ...], variant: str, form: str) -> bool:
        prompt = self._prompts[messages, variant, form]
        return isinstance(prompt, str) and all(message in prompt for message in messages)


def _variables(messages: Sequence[str], variant: str, form: str) -> dict[str, Any]:
    def content(text: str) -> object:
        return text if form == "text" else [{"type": "image"}] * (form == "image") + [{"type": "text", "text": text}]

    turns = [{"role": _ROLES[text[0]], "content": content(text)} for text in messages]
    return {
        "messages": turns,
        "add_generation_prompt": True,
        "now": "2011-11-11",
        **_TOKENS,
        **_VARIANTS.get(variant, {}),
    }


def _between(prompt: str, messages: Sequence[str]) -> list[str]:
    parts = re.split(f"({'|'.join(messages)})", prompt)
    if parts[1::2] != list(messages) or "'type': " in prompt:
        raise NoFormat("it does not give each message once, as text and in order")
    return parts[::2]
