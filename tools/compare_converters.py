"""Gives each family's checkpoint to vlmconv and to llama.cpp's converter, and tries both files.

    python -m tools.compare_converters --llama-cpp PATH/TO/llama.cpp --published FOLDER [--write] [--new | FAMILY ...]

This Python must have that converter's requirements. Each family's result replaces its line in the file of results as
soon as it is there, and the tables are made from that whole file. A run of all families starts that file again; --new
resumes one that was stopped. Runs on different families may go side by side.
"""

import argparse
import io
import logging
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import vlmconv
from tools import comparison_tables as tables
from tools.comparison_tables import Outcome, Rank, Row
from tools.generated_docs import ROOT, fill_in
from tools.photographs import Inputs, write_photographs
from tools.published_settings import published_configs, with_published
from vlmconv.conversion.choosing import converters_of
from vlmconv.core.text import printable, some
from vlmconv.sources import open_checkpoint
from vlmconv.writing.temporary import taking_turns

#: Below this, two tensors differ only by the type that they are stored in.
ROUNDING = 1e-3
THEIRS = "theirs.gguf"
RESULTS = ROOT / "tools" / "comparison.jsonl"
#: DeepSeek-OCR's file gives tiles their positions only at CLIP-L's width, so that one width is kept as published.
_CLIP_L = {
    "vision_config.width.clip-l-14-224.width": 1024,
    "vision_config.width.clip-l-14-224.heads": 16,
    "vision_config.width.sam_vit_b.downsample_channels": [8, 1024],
}
#: Worst first.
_VERDICTS = {"wrong_file": "wrong", "runtime_mismatch": "diverges", "unknown": "undecided", "pass": "right"}
_PRELOADED = ["torch", "transformers.models.siglip.configuration_siglip", "transformers.models.auto.configuration_auto"]
_PRELOADED += ["transformers.utils.type_validators", "mistral_common.tokens.tokenizers.mistral"]

#: A case, what writes its checkpoint in one layout, and the published model whose settings that has.
Layout = tuple[Any, Any, str]


def run_upstream(folder: Path, arguments: list[str]) -> str | None:
    """Runs in a process of its own. Returns why the converter failed, if it did."""
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # That converter needs its own, which is newer than the installed one.
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    log = io.StringIO()
    logging.basicConfig(stream=log, level=logging.ERROR, format="%(message)s", force=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        runpy.run_path(str(folder / sys.argv[0]), run_name="__main__")
    except (Exception, SystemExit) as error:
        return log.getvalue() or f"{type(error).__name__}: {error}"
    return None


def upstream_file(upstream: Path, source: Path, output: Path) -> str | None:
    # Forking from a server that has imported torch saves seconds on every case.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    arguments = [str(source), "--mmproj", "--outtype", "f16", "--outfile", str(output)]
    arguments += ["--mistral-format"] if (source / "params.json").exists() else []
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(run_upstream, upstream, arguments).result()


def outcome(bench: Any, file: Path, inputs: Inputs, modalities: Sequence[str]) -> Outcome:
    try:
        if not {encoder.modality for encoder in vlmconv.inspect(file).encoders} >= set(modalities):
            return Outcome(Rank.DOES_NOT_RUN, "lacks an encoder")
        statuses = set(map(_status, bench.checks(file, accept=())))
        images = inputs.image_errors(file, exported=file.name != THEIRS) if "vision" in modalities else ("", "")
        audio = inputs.audio_error(file) if "audio" in modalities else ""
    except vlmconv.VlmconvError as error:
        print(f"  {file.name}: {error}", file=sys.stderr)
        return Outcome(Rank.DOES_NOT_RUN, "does not run")
    verdict = next(words for status, words in _VERDICTS.items() if status in statuses)
    return Outcome(Rank.RIGHT if statuses == {"pass"} else Rank.NOT_RIGHT, verdict, *images, audio)


def _status(check: Any) -> str:
    """`verify` passes a mild difference of llama.cpp that no input avoids. Here only the unaltered model counts."""
    error = check.delivery.paired_error
    is_off = check.status == "pass" and not (error is not None and error < tables.DELIVERED)
    return "runtime_mismatch" if is_off else str(check.status)


def differences(ours: Path, theirs: Path) -> str:
    found = vlmconv.diff(ours, theirs)
    keys = [key for key in found.keys if key.key.startswith("clip.")]
    changed = [t.name for t in found.tensors if t.relative_error is None or t.relative_error > ROUNDING]
    groups = {
        "only ours": [*(key.key for key in keys if key.type_b is None), *found.only_in_a],
        "only theirs": [*(key.key for key in keys if key.type_a is None), *found.only_in_b],
        "other values": [*(key.key for key in keys if key.type_a and key.type_b), *changed],
    }
    return "; ".join(f"{label}: {_brief(names)}" for label, names in groups.items() if names) or "none"


def _brief(names: list[str]) -> str:
    return some(dict.fromkeys(f"`{re.sub(r'blk[.][0-9]+', 'blk.N', name).removeprefix('clip.')}`" for name in names), 6)


def cases_by_family(scratch: Path) -> dict[str, list[Any]]:
    """For each family that llama.cpp runs and that has a reference, the cases without flags, the main ones first."""
    from testkit.harness import Tiny, UpstreamCase, all_cases
    from testkit.harness.checkpoints import write_files

    in_llama_cpp = {family.name for family in vlmconv.models() if family.runs_in_llama_cpp}
    found: dict[str, list[Any]] = {}
    for case in sorted((case for cases in all_cases().values() for case in cases), key=lambda case: case.variant):
        if set(case.options) <= {"accept"} and not isinstance(case, UpstreamCase):
            if case.name in ("deepseek-ocr", "unlimited-ocr"):
                case = replace(case, write=case.write.but(_CLIP_L), layouts={})
            folder = Path(tempfile.mkdtemp(dir=scratch))
            _ = write_files(folder, case.write.files) if isinstance(case.write, Tiny) else case.write(folder)
            found.setdefault(converters_of(open_checkpoint(folder))[0].declaration.name, []).append(case)
    return {name: cases for name, cases in found.items() if name in in_llama_cpp}


def layouts_of(cases: Sequence[Any], configs: Mapping[Path, Any]) -> list[Layout]:
    """The layouts, with a published model's settings, of the first case that has one; else the first case's own."""
    for case in cases:
        dressed = (with_published(write, configs) for write in (case.write, *case.layouts.values()))
        if layouts := [(case, *found) for found in dressed if found]:
            return layouts
    return [(cases[0], write, tables.GENERATED) for write in (cases[0].write, *cases[0].layouts.values())]


def compare(family: str, upstream: Path, layouts: Sequence[Layout], scratch: Path, paths: Sequence[Path]) -> Row:
    """Gives llama.cpp's converter its best chance: the layout that suits it best."""
    from testkit.harness import Workbench

    tried = []
    for case, write, settings in layouts:
        bench = Workbench(case, tempfile.mkdtemp(dir=scratch), write)
        photos = Inputs(paths, bench)
        modalities = [kind for kind in vlmconv.plan(bench.source, accept="all").projectors if kind in bench.references]
        if failure := upstream_file(upstream, bench.source, bench.folder / THEIRS):
            reason = printable(failure.replace(str(bench.folder), "").split("\n")[0][:90])
            theirs = Outcome(Rank.NO_FILE, f"fails: `{reason}`")
        else:
            theirs = outcome(bench, bench.folder / THEIRS, photos, modalities)
        tried.append((theirs, bench, photos, settings))
        if theirs.rank > Rank.DOES_NOT_RUN:
            break
    theirs, bench, photos, settings = max(tried, key=lambda attempt: attempt[0].rank)
    unlike = differences(bench.file("f16"), bench.folder / THEIRS) if theirs.rank else ""
    ours = outcome(bench, bench.file("f16"), photos, modalities)
    return Row(family, settings, modalities, ours, theirs, unlike)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder that holds convert_hf_to_gguf.py")
    configs = "real models' configs, a subfolder each; repeatable"
    parser.add_argument("--published", type=Path, action="append", required=True, help=configs)
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: tools/comparison.jsonl")
    parser.add_argument("--new", action="store_true", help="resume: skip the families that have a result")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/performance.md and README.md")
    parser.add_argument("families", metavar="FAMILY", nargs="*", help="as `vlmconv models` names them (default: all)")
    return parser.parse_args()


def main() -> None:
    args, failed = _arguments(), []
    configs, upstream = published_configs(args.published), args.llama_cpp.resolve()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        layouts = {name: layouts_of(cases, configs) for name, cases in cases_by_family(scratch).items()}
        found, photos = sorted(layouts), write_photographs(scratch)
        if unknown := sorted(set(args.families).difference(found)):
            raise SystemExit(f"cannot compare {', '.join(unknown)}; the families are {', '.join(found)}")
        if not (args.families or args.new):
            tables.save(args.results, [])
        for name in args.families or found:
            if args.new and name in tables.load(args.results):
                continue
            start, row = time.monotonic(), None
            try:
                row = compare(name, upstream, layouts[name], scratch, photos)
                print(*tables.cells(row), f"{time.monotonic() - start:.0f} s", sep=" | ", flush=True)
            except Exception:  # One family must not cost the run of all the others.
                traceback.print_exc()
                failed.append(name)
            with taking_turns(args.results):
                others = [other for other in tables.load(args.results).values() if other.family != name]
                tables.save(args.results, [*others, row] if row else others)
    rows = tables.load(args.results)
    failed += [name for name in found if args.write and name not in rows and name not in failed]
    print(summary := tables.summary(rows.values()))
    if failed:
        raise SystemExit(f"no result for {', '.join(failed)}; go on with --new")
    if args.write:
        fill_in("docs/performance.md", "tools.compare_converters", tables.details(rows))
        fill_in("README.md", "tools.compare_converters", summary)


if __name__ == "__main__":
    main()
