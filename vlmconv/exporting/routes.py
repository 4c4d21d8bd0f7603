"""Which way the flags choose to the text model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import UsageError
from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted, suggestion
from vlmconv.exporting.chat import Chat
from vlmconv.exporting.converted_model import ConvertedModel, Converter, find_converter
from vlmconv.exporting.given_model import GivenModel
from vlmconv.exporting.text_model import TextModel, read_text_model
from vlmconv.exporting.text_writer import OwnModel, TextWriter, shared_keys
from vlmconv.mmproj.metadata import Metadata
from vlmconv.sources import Checkpoint
from vlmconv.text_models import TEXT_TYPES, TextDraft, draft_text_model

#: Each flag with those that it excludes, and why.
_EXCLUDES = {
    "--no-text-model": (("--text-model", "--llama-cpp", "--text-type", "--imatrix"), "it writes only mmproj files"),
    "--text-model": (("--llama-cpp", "--text-type", "--imatrix"), "that file is copied as it is"),
    "--llama-cpp": (("--imatrix",), "its converter takes none"),
}


@dataclass(frozen=True)
class Route:
    types: Sequence[str]
    imatrix: Path | None
    given: TextModel | None
    converter: Converter | None

    def draft(self, checkpoint: Checkpoint, findings: Findings) -> TextDraft | None:
        """If vlmconv writes the text model: all that its types share. Raises PlanError."""
        return None if self.given or self.converter else draft_text_model(checkpoint, findings)

    def plan(
        self,
        source: object,
        checkpoint: Checkpoint,
        draft: TextDraft | None,
        start: Path,
        mmproj: Metadata,
        chat: Chat,
        findings: Findings,
    ) -> TextWriter:
        """`start` is a new text model's path up to its type, and `mmproj` has the keys of authorship."""
        metadata = shared_keys(mmproj)
        if self.given:
            return GivenModel(self.given, checkpoint, metadata, findings)
        if self.converter:
            return ConvertedModel(self.converter, source, checkpoint, start, metadata, chat, findings)
        assert draft
        return OwnModel(draft, start, self.types, self.imatrix, {**metadata, **chat.metadata}, findings)


def choose_route(
    text_types: Sequence[str],
    imatrix: Path | None,
    text_model: Path | None,
    llama_cpp: Path | None,
    no_text_model: bool,
    trust_remote_code: bool,
) -> Route | None:
    """Checks the flags, before the source is opened."""
    given = {
        "--text-type": text_types,
        "--imatrix": imatrix,
        "--text-model": text_model,
        "--llama-cpp": llama_cpp,
        "--no-text-model": no_text_model,
    }
    for flag, (excluded, reason) in _EXCLUDES.items():
        if given[flag] and (other := next((other for other in excluded if given[other]), None)):
            raise UsageError(f"{flag} does not go with {other}, as {reason}; give one of them")
    if no_text_model:
        return None
    types = list(dict.fromkeys(str(type_).strip().lower() for type_ in text_types or ["auto"]))
    if unknown := next((type_ for type_ in types if type_ not in TEXT_TYPES), None):
        choices = ", ".join(TEXT_TYPES)
        raise UsageError(
            f"unknown --text-type {quoted(unknown)}; choose from {choices}.{suggestion(unknown, TEXT_TYPES)}"
        )
    converter = find_converter(llama_cpp, types, trust_remote_code) if llama_cpp else None
    return Route(types, imatrix, read_text_model(text_model) if text_model else None, converter)
