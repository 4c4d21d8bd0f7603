"""A case is a generated checkpoint and what to try on it; a workbench converts and runs it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import vlmconv
from testkit.thorough import THOROUGH
from vlmconv.api.verify import conversions
from vlmconv.core.discovery import import_all
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.opening import open_source
from vlmconv.runtime.runner import open_runner
from vlmconv.verification.inputs.files import Given
from vlmconv.verification.references import find_references
from vlmconv.verification.run import Session


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    #: Writes the checkpoint into the folder that it is given. Usually a `Tiny`.
    write: Callable[[Path], object]
    #: Inputs on which the paired embeddings must be equal, beside each reference's default one.
    inputs: Sequence = ()
    #: Pairs of a known difference's name and an input on which `verify` must name it. None stands for the default
    #: inputs, which then need not pass.
    differs: Sequence = ()
    #: For a difference that `verify` does not see, by its name: a function of the workbench that is true if it shows.
    shows: Mapping[str, Callable] = field(default_factory=dict, kw_only=True)
    #: Other ways to store the same weights, by name. Each must give the same bytes, and pass.
    layouts: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    #: Keyword arguments of `vlmconv.convert`.
    options: Mapping = field(default_factory=dict)
    #: A variant of another case, which skips the checks that would only repeat: other types, the swap, token counts.
    variant: bool = False
    #: A pass through the runtime takes seconds, as for any audio. A quick run then compares with the f32 file's
    #: embeddings, and skips the tests that would run a whole verdict again.
    costly: bool = field(default=False, kw_only=True)
    #: A quick run checks only its bytes.
    thorough: bool = field(default=False, kw_only=True)
    #: The ranges of image sides and of seconds from which token counts are tried.
    sides: tuple[int, int] = (20, 400)
    seconds: tuple[float, float] = (0.5, 70)
    #: What `preprocess` cannot cure, by name, each with the limit on the error of the paired embeddings, or
    #: None if there are none to compare. A variant's images are tried only if this is given.
    remains: Mapping[str, float | None] | None = field(default=None, kw_only=True)
    #: Two tensors of the file to exchange, if the first block has no pair of the usual names.
    swap: tuple[str, str] | None = None

    @property
    def defaults_match(self):
        return all(media is not None for _, media in self.differs)


class Workbench:
    """One case's checkpoint, files and original model, each made once."""

    def __init__(self, case, folder, write=None):
        self.case, self.folder = case, Path(folder)
        self._rows = {}
        self.source = self.folder / "checkpoint"
        self.source.mkdir(parents=True)
        (write or case.write)(self.source)

    @cached_property
    def checkpoint(self):
        return open_source(self.source, self.case.options)

    @cached_property
    def references(self):
        return find_references(self.checkpoint)

    @property
    def spared(self):
        """Whether this run leaves out the verdicts that only repeat the f32 file's."""
        return not THOROUGH and (self.case.costly or "audio" in self.references)

    def file(self, outtype="f32"):
        path = self.folder / f"{outtype}.gguf"
        if not path.exists():
            vlmconv.convert(self.source, outfile=path, outtype=outtype, **{"accept": "all", **self.case.options})
        return path

    def rows(self, outtype):
        """What the runtime makes of each encoder's default input."""
        if outtype not in self._rows:
            self._rows[outtype] = self.rows_of(self.file(outtype))
        return self._rows[outtype]

    def rows_of(self, file):
        with closing(open_runner(read_mmproj(file))) as runner:
            return {kind: runner.encode(self.references[kind].default_input()).rows for kind in runner.modalities}

    def prompt(self, media):
        """The text that the runtime puts around an input's embeddings, with `#` for each run of them."""
        with closing(open_runner(read_mmproj(self.file()))) as runner:
            return "".join(part if isinstance(part, str) else "#" for part in runner.layout(media))

    def checks(self, file, inputs=(), defaults=True, accept=("all",)):
        """The check of each encoder on its default input, and then that of each of `inputs`."""
        if not inputs and not defaults:
            return []
        drafts = partial(conversions, self.checkpoint)
        with Session(read_mmproj(file), self.references, drafts, accept=accept) as session:
            trials = [(encoder, None) for encoder in session.encoders if defaults]
            trials += [(media.modality, Given(media, media)) for media in inputs]
            return [session.compare(*trial).check for trial in trials]


def all_cases():
    """Every family's cases, by the name of its module in `testkit.families`."""
    modules = {module.__name__.rpartition(".")[2]: module for module in import_all("testkit.families")}
    return {name: module.CASES for name, module in modules.items() if hasattr(module, "CASES")}
