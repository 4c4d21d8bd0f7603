"""Checks that an mmproj and a text model belong together."""

from collections.abc import Sequence

from vlmconv.core.errors import FormatError
from vlmconv.core.findings import Findings
from vlmconv.core.text import counted, quoted
from vlmconv.mmproj.reader import GgufFile
from vlmconv.projectors.audit import AuditedEncoder


def check_pair(encoders: Sequence[AuditedEncoder], text: GgufFile, findings: Findings) -> None:
    width, deepstack = _input_width(text)
    tokens = text.metadata.get("tokenizer.ggml.tokens")
    vocabulary = set(tokens.value) if tokens and tokens.type_name == "STRING[]" else None
    for encoder in encoders:
        if encoder.row_width is None:
            findings.warn(f"the width of the {encoder.graph.modality} embeddings is unknown, so it was not compared")
        elif encoder.row_width != width * (1 + deepstack) and encoder.output_width == width:
            findings.problem(_deepstack_fault(encoder.row_width // width - 1, deepstack, width, text))
        elif encoder.row_width != width * (1 + deepstack):
            detail = f" ({width} for the input and each of {deepstack} deepstack layers)" if deepstack else ""
            findings.problem(
                f"the {encoder.graph.modality} embeddings are {encoder.row_width} wide, but {text.path} takes "
                f"{width * (1 + deepstack)}{detail}; the two files are of different models"
            )
        if vocabulary is None:
            findings.warn(f"{text.path} has no vocabulary, so marker tokens were not checked")
            continue
        for marker in encoder.markers:
            if not vocabulary & _spellings(marker):
                findings.problem(f"the vocabulary of {text.path} lacks the marker token {quoted(marker)}")


def _deepstack_fault(given: int, declared: int, width: int, text: GgufFile) -> str:
    """The widths agree, so the two may well be of one model, and one of them was converted without the layers."""
    lacking = "the text model" if declared < given else "the mmproj"
    return (
        f"the mmproj gives embeddings {width * (1 + given)} wide, with {counted(given, 'deepstack feature')}, but "
        f"{text.path} declares {counted(declared, 'deepstack layer')} and so takes {width * (1 + declared)}; if both "
        f"are of one model, convert {lacking} again from the whole checkpoint, with a current converter"
    )


def _input_width(text: GgufFile) -> tuple[int, int]:
    architecture = text.metadata.get("general.architecture")
    prefix = architecture.value if architecture else ""
    stated, table = text.metadata.get(f"{prefix}.embedding_length"), text.tensors.get("token_embd.weight")
    width = stated.value if stated else table.shape[-1] if table and table.shape else None
    if text.is_mmproj or not isinstance(width, int):
        raise FormatError(f"{text.path} is not a text model; --text-model takes the GGUF that goes with the mmproj")
    deepstack = text.metadata.get(f"{prefix}.n_deepstack_layers")
    return width, deepstack.value if deepstack and isinstance(deepstack.value, int) else 0


def _spellings(marker: str) -> set[str]:
    """A token as stored by plain, byte-level and SentencePiece vocabularies."""
    byte_level = marker.replace("\n", "\u010a").replace(" ", "\u0120")
    return {marker, byte_level, marker.replace(" ", "\u2581"), marker.replace("\n", "<0x0A>")}
