"""Shows a plan, or the file made from it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from vlmconv.api.convert import ConvertResult
from vlmconv.cli.console import table
from vlmconv.core.text import counted, shape_text, shell_line, size_text
from vlmconv.pipeline.recipe import Plan


def result_json(result: ConvertResult) -> dict[str, Any]:
    plan = result.plan
    return {
        "path": result.path,
        "written": result.written,
        "seconds": round(result.seconds, 3),
        **{name: getattr(plan, name) for name in ("source", "family", "projectors", "runs_in_llama_cpp", "outtype")},
        "size": plan.size,
        "metadata": {key: {"type": value.type_name, "value": value.plain()} for key, value in plan.metadata.items()},
        "tensors": [
            {name: getattr(entry, name) for name in ("name", "shape", "reason", "nbytes", "origin")}
            | {"type": entry.type.name}
            for entry in plan.tensors
        ],
        "warnings": plan.warnings,
        "notes": plan.notes,
        "verification": result.verification,
    }


def dry_run_lines(result: ConvertResult) -> Iterator[str]:
    plan = result.plan
    keys = [(key, value.type_name, value.plain()) for key, value in plan.metadata.items()]
    yield from table([("key", "type", "value"), *keys])
    yield ""
    rows = [(e.name, shape_text(e.shape), e.type, e.reason, size_text(e.nbytes)) for e in plan.tensors]
    yield from table([("tensor", "shape", "type", "reason", "size"), *rows], right=[4])
    yield ""
    yield f"Would write {result.path}"
    yield _summary(plan)


def written_lines(result: ConvertResult) -> Iterator[str]:
    plan, path = result.plan, shell_line([result.path])
    medium = "--image IMAGE" if "vision" in plan.projectors else "--audio AUDIO"
    yield f"Wrote {result.path} in {result.seconds:.1f} s"
    yield _summary(plan)
    if plan.runs_in_llama_cpp:
        yield f"Next: llama-mtmd-cli -m TEXT-MODEL.gguf --mmproj {path} {medium} -p 'Describe this.'"
    else:
        yield f"Next: vlmconv encode {path} {medium} --output embeddings.npy"


def _summary(plan: Plan) -> str:
    types = Counter(entry.type.name for entry in plan.tensors)
    return (
        f"{plan.family} ({', '.join(plan.projectors.values())}), {plan.outtype}, {size_text(plan.size)}, "
        f"{counted(len(plan.tensors), 'tensor')}: {', '.join(f'{count} {name}' for name, count in types.most_common())}"
    )
