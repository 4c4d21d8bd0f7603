"""Every way from measurements to a status."""

from dataclasses import replace

import pytest

from vlmconv import Affects, Diagnosis, Difference
from vlmconv.verification.verdict import Measurements, Parity, decide, worst

FAULT = Diagnosis("block", "A tensor is off.", 1)
SLIGHT = Difference("slight one", "", affects=Affects.EVERY_INPUT)
SEVERE = replace(SLIGHT, name="severe one", severe="0.43 off")
AVOIDABLE, DEVICE = Difference("letterboxing", ""), Difference("device", "")
MARKERS = Difference("markers", "", affects=Affects.PROMPT)
AGREES, DIVERGES, MASKED = Parity("agrees"), Parity("diverges", diagnosis=FAULT), Parity("masked", met=(AVOIDABLE,))


def row(name, status, passed, generated=AGREES, *, accept=(), strict=False, **found):
    return pytest.param(Measurements(generated, **found), accept, strict, status, passed, id=name)


TABLE = [
    row("all agrees", "pass", True),
    row("all agrees on an untested version", "pass", True, tested=False),
    row("diverges", "wrong_file", False, DIVERGES),
    row("diverges on an untested version", "unknown", False, DIVERGES, tested=False),
    row("damage needs no tested version", "wrong_file", False, fault=FAULT, tested=False),
    row("a wrong file cannot be accepted", "wrong_file", False, DIVERGES, differences=(SEVERE,), accept=["all"]),
    row("the user's input clears no fault", "wrong_file", False, DIVERGES, given=AGREES),
    row("nothing can be compared", "unknown", False, MASKED, differences=(AVOIDABLE,), accept=["letterboxing"]),
    row("only the user's input can be compared", "pass", True, MASKED, given=AGREES),
    row("only the user's input diverges", "runtime_mismatch", False, given=DIVERGES, accept=["all"]),
    row("and no fresh conversion does so too", "wrong_file", False, given=DIVERGES, has_fresh=False),
    row("slight", "pass", True, differences=(SLIGHT,), effect=0.09),
    row("slight, but strict", "runtime_mismatch", False, differences=(SLIGHT,), strict=True),
    row("strict, but accepted", "runtime_mismatch", True, differences=(SLIGHT,), strict=True, accept=["slight-one"]),
    row("declared slight, measured severe", "runtime_mismatch", False, differences=(SLIGHT,), effect=0.11),
    row("a tenth more tokens", "runtime_mismatch", False, differences=(SLIGHT,), token_change=0.11),
    row("markers around few tokens", "pass", True, differences=(MARKERS,), token_change=0.2),
    row("declared severe", "runtime_mismatch", False, differences=(SEVERE,)),
    row("accepted by name", "runtime_mismatch", True, differences=(SEVERE, SLIGHT), effect=1, accept=["Severe one"]),
    row("accepted with all", "runtime_mismatch", True, differences=(SEVERE,), accept=["all"]),
    row("another name accepted", "runtime_mismatch", False, differences=(SEVERE,), accept=["slight-one"]),
    row("the user can avoid it", "runtime_mismatch", False, given=MASKED, differences=(AVOIDABLE,), accept=["all"]),
    row("but accepts it", "runtime_mismatch", True, given=MASKED, differences=(AVOIDABLE,), accept=["letterboxing"]),
    row("the generated input meets it", "pass", True, differences=(AVOIDABLE,), effect=0.01),
    row("and is far off", "runtime_mismatch", False, differences=(AVOIDABLE,), effect=0.5),
    row("the device", "runtime_mismatch", False, differences=(DEVICE,)),
]


@pytest.mark.parametrize(("found", "accept", "strict", "status", "passed"), TABLE)
def test_the_table(found, accept, strict, status, passed):
    verdict = decide(found, accept, strict)
    assert (verdict.status, verdict.passed, verdict.diagnosis is None) == (status, passed, passed)


def test_the_worst_status_wins():
    assert worst(["pass", "runtime_mismatch"]) == "runtime_mismatch"
    assert worst(["runtime_mismatch", "unknown"]) == "unknown"
    assert worst(["unknown", "wrong_file", "pass"]) == "wrong_file"
    assert worst([]) == "unknown"
