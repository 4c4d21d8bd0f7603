"""Times `vlmconv.preprocess` on a 12-megapixel JPEG, beside bare Pillow decoding, resizing and saving it.

Both write a PNG with the quickest compression.

python -m tools.time_preprocess MMPROJ...
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageChops
from skimage import data

import vlmconv
from tools.generated_docs import markdown_table
from vlmconv.core.findings import Findings
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.geometries import geometry_of
from vlmconv.preprocessing.steps import Filter

SIZE = (4032, 3024)


def photograph(path: Path, orientation: int) -> Path:
    """Copies of a public-domain photograph side by side, with grain: rows that repeat would compress too quickly."""
    tile, picture, exif = Image.fromarray(data.astronaut()), Image.new("RGB", SIZE), Image.Exif()
    for left in range(0, SIZE[0], tile.width):
        for top in range(0, SIZE[1], tile.height):
            picture.paste(tile, (left, top))
    exif[ExifTags.Base.Orientation] = orientation
    grain = np.random.default_rng(0).integers(0, 8, SIZE[::-1], np.uint8)
    ImageChops.add(picture, Image.fromarray(grain).convert("RGB")).save(path, quality=92, exif=exif)
    return path


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(file: Path, photo: Path, filter_: Filter, runs: int) -> tuple[str, ...]:
    ours, bare = photo.with_name("ours.png"), photo.with_name("bare.png")
    result = vlmconv.preprocess(file, photo, ours)
    size = result.images[0].size
    stored = size if result.images[0].original_size == SIZE else size[::-1]

    def pillow() -> None:
        with Image.open(photo) as picture:
            picture.resize(stored, filter_.value).save(bare, compress_level=1)

    pairs = [(seconds(lambda: vlmconv.preprocess(file, photo, ours)), seconds(pillow)) for _ in range(runs)]
    own, other = (statistics.median(times) for times in zip(*pairs, strict=True))
    return result.family, photo.stem, "{}x{}".format(*size), f"{own:.2f} s", f"{other:.2f} s", f"{own / other:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", metavar="MMPROJ", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = [photograph(Path(scratch, f"{name}.jpg"), tag) for name, tag in (("upright", 1), ("turned", 6))]
        filters = {
            file: geometry_of(read_mmproj(file, whole=False), None, {}, Findings()).filter for file in args.files
        }
        rows = [compare(file, photo, filters[file], args.runs) for file in args.files for photo in photos]
    print(markdown_table(("Family", "Photograph", "Result", "preprocess", "Bare Pillow", "Ratio"), rows))


if __name__ == "__main__":
    main()
