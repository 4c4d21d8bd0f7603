"""`plan`: all that a conversion will write, from headers and configs alone."""

from typing import Unpack

from vlmconv.core.findings import ProgressCallback
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Options
from vlmconv.pipeline.planning import prepare
from vlmconv.pipeline.recipe import Plan


def plan(source: Source, *, progress: ProgressCallback | None = None, **options: Unpack[Options]) -> Plan:
    """What `convert` would write with these options. Raises PlanError with every problem found."""
    return prepare(source, options, progress).plan()
