"""A chat's format in Go's template language, as a Modelfile holds it."""

import re

from vlmconv.exporting.samples import ChatFormat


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


def is_plain(text: str) -> bool:
    """Whether the Modelfile's parser keeps it as it is between quotes."""
    return text.isprintable() and '"' not in text


def _literal(text: str) -> str:
    """Text that stays text, both for the Modelfile's parser and in Go's template."""
    if is_plain(text.replace("\n", "")) and not re.search(r"\{(\{|\Z)", text):
        return text
    data = text.encode(errors="replace")
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in data)
    return '{{ "' + "".join(escaped) + '" }}'
