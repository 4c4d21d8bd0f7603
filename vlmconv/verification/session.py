"""From a file, a checkpoint and the user's inputs to one comparison per encoder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing

from vlmconv.errors import SourceError, UsageError
from vlmconv.findings import Progress, ProgressCallback
from vlmconv.mmproj.reader import GgufFile
from vlmconv.running.media import Image, Media, Sound, Video
from vlmconv.running.runner import open_runner
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.text import quoted
from vlmconv.verification.comparison import Comparison, compare, original_model_errors
from vlmconv.verification.references import find_references
from vlmconv.verification.references.base import Reference
from vlmconv.verification.references.remote import Remote

#: Above this many pixels, plain attention over a whole image could need gigabytes.
_LARGE_IMAGE = 1_000_000


def references_for(checkpoint: Checkpoint, trust_remote_code: bool) -> dict[str, Reference]:
    if references := find_references(checkpoint):
        return references
    config = checkpoint.config()
    if not config.found:
        raise SourceError(f"{checkpoint.label} has no {config.file}; name the original model with --base")
    unknown = (
        f"vlmconv has no reference for {checkpoint.label} (architectures: {quoted(config.data.get('architectures'))})"
    )
    if not config.data.get("auto_map"):
        raise SourceError(f"{unknown}. `vlmconv models` lists the families that it can verify")
    if not trust_remote_code:
        raise SourceError(f"{unknown}. To run the checkpoint's own code, read it and then pass --trust-remote-code")
    return {"vision": Remote(checkpoint)}


def compare_encoders(
    file: GgufFile,
    references: Mapping[str, Reference],
    inputs: Mapping[str, str | os.PathLike[str]],
    only: str | None,
    progress: ProgressCallback | None,
) -> tuple[str, list[Comparison]]:
    """The runner's name, and the comparisons: for the modalities of `inputs` and `only`, else for all in the file."""
    image = Image.read(inputs["vision"]) if "vision" in inputs else None
    large = image is not None and image.size[0] * image.size[1] > _LARGE_IMAGE
    with closing(open_runner(file, flash_attention=large)) as runner:
        chosen = list(_choose(file, runner.modalities, references, [*inputs, *([only] if only else [])]))
        comparisons: list[Comparison] = []
        for reference in chosen:
            if progress:
                progress(Progress("verifying", len(comparisons), len(chosen), "encoder"))
            media: Media | None = image if reference.modality == "vision" else None
            if reference.modality == "audio" and "audio" in inputs:
                with original_model_errors(reference):
                    media = Sound.read(inputs["audio"], reference.processor.sampling_rate)
            if reference.modality == "video" and "video" in inputs:
                media = Video.read(inputs["video"])
            comparisons.append(compare(file, runner, reference, media))
        if progress:
            progress(Progress("verifying", len(chosen), len(chosen), "encoder"))
        return runner.name, comparisons


def _choose(
    file: GgufFile, present: tuple[str, ...], references: Mapping[str, Reference], asked: list[str]
) -> Iterator[Reference]:
    if not present:
        raise UsageError(f"{file.path} has no encoder")
    for modality in dict.fromkeys(asked or present):
        if modality not in present:
            raise UsageError(f"{file.path} has no {modality} encoder, only {' and '.join(present)}")
        if modality not in references:
            label = next(iter(references.values())).checkpoint.label
            raise UsageError(
                f"{file.path} has an encoder for {modality}, but {label} has none. Name the checkpoint that the "
                "file was made from, or choose another encoder with --only"
            )
        yield references[modality]
