"""The settings of a checkpoint, from whichever files this version of transformers put them in."""

from collections.abc import Mapping
from typing import Any

from vlmconv.core.config import Document
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.text import printable, quoted
from vlmconv.sources.checkpoint import ProcessorKind
from vlmconv.sources.files import Files

NESTED = "processor_config.json"
SHARED = "preprocessor_config.json"

#: The sections of the nested file, and the files of their own, that can hold each kind; first choice first.
_SECTIONS = {
    "image": ("image_processor",),
    "audio": ("feature_extractor", "audio_processor"),
    "video": ("video_processor",),
}
_OWN_FILES = {
    "image": (SHARED,),
    "audio": (SHARED,),
    "video": ("video_preprocessor_config.json", SHARED),
}


class Documents:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._read: dict[str, Document] = {}
        self._conflicts = Findings()

    def get(self, file: str) -> Document:
        if file not in self._read:
            found = self._files.has(file)
            self._read[file] = Document(file, self._files.json(file) if found else {}, found)
        return self._read[file]

    def processor(self, kind: ProcessorKind) -> Document:
        """A section of the nested file wins over a file of its own, as it does in transformers."""
        nested = self.get(NESTED)
        own = next((document for file in _OWN_FILES[kind] if (document := self.get(file)).found), None)
        sections = _SECTIONS[kind] + (_SECTIONS["image"] if kind == "video" and own is None else ())
        section = next((key for key in sections if nested.data.get(key) is not None), None)
        if section is not None and not isinstance(stated := nested.data[section], Mapping):
            raise SourceError(f"{NESTED}: {section} is {quoted(stated)}, but must be an object of settings")
        below = {key: value for key, value in nested.data.items() if not any(key in s for s in _SECTIONS.values())}
        if section is not None:
            if own is not None and own.file == _OWN_FILES[kind][0]:
                self._compare(section, nested.data[section], own)
            return Document(NESTED, {**below, **nested.data[section]})
        if own is not None:
            return Document(own.file, {**below, **own.data})
        return Document(_OWN_FILES[kind][0], below, found=False)

    def review(self, findings: Findings) -> None:
        for message in self._conflicts.warnings:
            findings.warn(message)

    def _compare(self, section: str, settings: Mapping[str, Any], other: Document) -> None:
        for key in sorted(settings.keys() & other.data.keys()):
            taken, ignored = _stated(settings[key]), _stated(other.data[key])
            if None not in (taken, ignored) and taken != ignored and not key.endswith(("_type", "_class", "_map")):
                self._conflicts.warn(
                    f"{NESTED} and {other.file} disagree: {section}.{printable(key)} is {quoted(taken)} in the "
                    f"first and {quoted(ignored)} in the second. Took the first, as transformers does"
                )


def _stated(value: Any) -> Any:
    """A value without the null entries that some versions write out."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else value
