"""What every family's test is made of: generated checkpoints, cases, and the checks that they all share."""

import pytest

pytest.register_assert_rewrite(
    "tests.families.harness.peer",
    "tests.families.harness.checks",
    "tests.families.harness.preprocessed",
    "tests.families.harness.settings",
    "tests.families.harness.token_counts",
)

from tests.families.harness.cases import Case, Workbench, all_cases  # noqa: E402
from tests.families.harness.checkpoints import Tiny, as_saved, prefixed, renamed, without  # noqa: E402
from tests.families.harness.checks import FamilyChecks  # noqa: E402
from tests.families.harness.editing import edited  # noqa: E402
from tests.families.harness.peer import PeerCase, PeerChecks  # noqa: E402
from tests.families.harness.published import Published  # noqa: E402
from tests.families.harness.settings import Refused  # noqa: E402
from vlmconv.runtime.media import Image, Sound, Video

image, audio, video = Image.generate, Sound.generate, Video.generate

__all__ = [
    "Case",
    "FamilyChecks",
    "PeerCase",
    "PeerChecks",
    "Published",
    "Refused",
    "Tiny",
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
