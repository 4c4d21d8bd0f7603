"""Asserts that `verify` passes a file, and finds and locates each small fault in it."""

from testkit.faults import small_faults
from testkit.harness import edited
from testkit.harness.checks import explain
from vlmconv.mmproj.reader import read_mmproj


def assert_sharp(bench, file, scratch):
    (check,) = bench.checks(file)
    assert check.passed and not check.correctness.deviations and not check.correctness.warnings, explain(check)
    assert check.correctness.relative_error < check.correctness.limit == 2e-3
    for name, (edit, where, block, word) in small_faults(read_mmproj(file)).items():
        (bad,) = bench.checks(edited(file, scratch / "faulty.gguf", edit))
        assert bad.correctness.right is False and bad.delivery.causes[0] == "the file", name
        assert (bad.diagnosis.where, bad.diagnosis.block) == (where, block) and word in bad.diagnosis.message, name
    return check
