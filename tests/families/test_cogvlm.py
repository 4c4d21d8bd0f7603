from dataclasses import replace

from testkit.families.cogvlm import CASES, COG
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestCogVlm(RecordedChecks, FamilyChecks):
    cases = CASES[:1]
    refusals = [Refused(replace(COG, extra={"vision.conv.weight": (64, 64, 2, 2)}), message="CogVLM2")]


class TestResizing(FamilyChecks):
    cases = CASES[1:]
