"""Ollama's Modelfile: the files, the chat template in Go's template language, and the stop words."""

import re

from vlmconv.exporting.chat_format import ChatFormat, NoFormat, learn_format, saved_template
from vlmconv.exporting.folder import MODELFILE, TEMPLATE, Staging
from vlmconv.exporting.text_half import TextHalf
from vlmconv.exporting.text_model import TextModel
from vlmconv.findings import Findings
from vlmconv.sources import Checkpoint


def write_chat_files(
    staging: Staging, half: TextHalf, mmproj: str | None, model: TextModel, checkpoint: Checkpoint, findings: Findings
) -> None:
    """The Modelfile, if there is an `mmproj` for images, and the source's chat template if the GGUF has another."""
    own = model.get("tokenizer.chat_template")
    template = saved_template(checkpoint) or own
    if template and template.strip() != (own or "").strip():
        staging.write(TEMPLATE, template)
    if mmproj is None:
        findings.note("there is no Modelfile, as Ollama takes an mmproj only for images")
    elif len(half.names) > 1:
        findings.warn(
            "there is no Modelfile, as Ollama takes no split GGUF. `llama-gguf-split --merge` joins the parts"
        )
    else:
        files = [f"FROM ./{half.names[0]}", f"FROM ./{mmproj}", *[f"ADAPTER ./{half.lora_name}"] * bool(half.lora_name)]
        staging.write(MODELFILE, "\n".join([*files, *chat_lines(template, model, findings), ""]))


def chat_lines(template: str | None, model: TextModel, findings: Findings) -> list[str]:
    """The Modelfile's TEMPLATE and stop words, from a Jinja template."""
    lines, stops = [], [model.token("eos")]
    try:
        if not template:
            raise NoFormat("neither the source nor the text model has one")
        chat = learn_format(template, {"bos_token": model.token("bos"), "eos_token": model.token("eos")})
    except NoFormat as reason:
        findings.warn(
            f"the Modelfile has no TEMPLATE, as none can be derived from the chat template: {reason}. Add one before "
            "you use Ollama"
        )
    else:
        lines.append(f'TEMPLATE """{go_template(chat, model.token("bos") if model.adds_bos else "")}"""')
        stops.insert(0, _end_of_answer(chat, model))
        if chat.system is None:
            findings.warn("the Modelfile's TEMPLATE leaves out system messages, which have no fixed place in this chat")
    return lines + [f'PARAMETER stop "{stop}"' for stop in dict.fromkeys(stops) if stop and _is_plain(stop)]


def go_template(chat: ChatFormat, bos: str) -> str:
    """`bos` is what the tokenizer puts first by itself. Ollama starts a message that has images with `[img-0]`."""
    space = chat.text_only_space
    opening = _literal(chat.opening.removeprefix(bos).removesuffix(space))
    if chat.system:
        before, after = _literal(chat.system[0].removeprefix(bos)), _literal(chat.system[1].removesuffix(space))
        opening = f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
    no_image = '{{ if or (lt (len .Content) 5) (ne (slice .Content 0 5) "[img-") }}'
    return "".join(
        [
            opening,
            '{{ $role := "" }}{{ range .Messages }}',
            '{{ if eq .Role "user" }}{{ if $role }}',
            _literal(chat.after_answer.removesuffix(space)),
            "{{ end }}",
            f"{no_image}{space}{{{{ end }}}}" if space else "",
            '{{ .Content }}{{ $role = .Role }}{{ else if eq .Role "assistant" }}',
            _literal(chat.after_question),
            "{{ .Content }}{{ $role = .Role }}{{ end }}{{ end }}",
            '{{ if eq $role "user" }}',
            _literal(chat.cue),
            "{{ end }}",
        ]
    )


def _end_of_answer(chat: ChatFormat, model: TextModel) -> str:
    """The special token that follows an answer, or else the first line of what does."""
    following = chat.after_answer.strip()
    tokens = [token for token in model.special_tokens() if token.strip() and following.startswith(token)]
    return max(tokens, key=len, default=following.partition("\n")[0].strip())


def _is_plain(text: str) -> bool:
    """Whether the Modelfile's parser keeps it as it is between quotes."""
    return text.isprintable() and '"' not in text


def _literal(text: str) -> str:
    """Text that stays text, both for the Modelfile's parser and in Go's template."""
    if _is_plain(text.replace("\n", "")) and not re.search(r"\{(\{|\Z)", text):
        return text
    data = text.encode(errors="replace")
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in data)
    return '{{ "' + "".join(escaped) + '" }}'
