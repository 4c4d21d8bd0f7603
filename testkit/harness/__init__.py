"""What every family's test is made of: generated checkpoints, cases, and the checks that they all share."""

from testkit.harness.cases import Case, Workbench, all_cases
from testkit.harness.checkpoints import Tiny, as_saved, prefixed, renamed, without
from testkit.harness.checks import FamilyChecks
from testkit.harness.editing import edited
from testkit.harness.published import Published
from testkit.harness.settings import Refused
from testkit.harness.upstream import UpstreamCase, UpstreamChecks
from vlmconv.runtime.media import Image, Sound, Video

image, audio, video = Image.generate, Sound.generate, Video.generate

__all__ = [
    "Case",
    "FamilyChecks",
    "Published",
    "Refused",
    "Tiny",
    "UpstreamCase",
    "UpstreamChecks",
    "Workbench",
    "all_cases",
    "as_saved",
    "audio",
    "edited",
    "image",
    "prefixed",
    "renamed",
    "video",
    "without",
]
