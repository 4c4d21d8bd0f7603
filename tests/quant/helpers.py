import numpy as np

from testkit.harness import image
from vlmconv.runtime.libmtmd import Mtmd

UNSEEN = image(130, 100, seed=99)


def error(file, exact, media=UNSEEN):
    """The relative error of one file's embeddings against another's, in the real runtime."""
    with Mtmd(file) as ours, Mtmd(exact) as theirs:
        rows, wanted = ours.encode(media).rows, theirs.encode(media).rows
    return np.linalg.norm(rows - wanted) / np.linalg.norm(wanted)


def by_name(plan):
    return {entry.name: entry for entry in plan.tensors}
