"""The images of the benchmarks: samples that scikit-image and matplotlib ship, and pages that are drawn here."""

import argparse
import difflib
import pydoc
import textwrap
from pathlib import Path

import matplotlib
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import skimage.data
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

_SAMPLES = Path(skimage.data.__file__).parent
_MATPLOTLIB = Path(matplotlib.get_data_path())


def write_calibration_images(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for name in ("astronaut.png", "coffee.png", "rocket.jpg", "camera.png", "gravel.png"):
        (folder / name).write_bytes((_SAMPLES / name).read_bytes())
    _page(argparse, PIL.ImageFont.load_default(23), 72).save(folder / "typeset.png")
    return folder


def tuning_images() -> dict[str, PIL.Image.Image]:
    """For choosing constants."""
    photographs = ("chelsea.png", "motorcycle_left.png", "coins.png", "ihc.png", "hubble_deep_field.jpg")
    return {name: PIL.Image.open(_SAMPLES / name) for name in (*photographs, "page.png", "text.png")}


def held_out_images() -> dict[str, PIL.Image.Image]:
    """For published figures. No constant or method may be chosen by looking at these."""
    return {
        "grace_hopper.jpg": PIL.Image.open(_MATPLOTLIB / "sample_data/grace_hopper.jpg"),
        **{n: PIL.Image.open(_SAMPLES / n) for n in ("brick.png", "retina.jpg", "moon.png", "clock_motion.png")},
        "grass.png": PIL.Image.open(_SAMPLES / "grass.png"),
        "chart": _chart(),
        "page of text": _page(
            difflib.Differ, PIL.ImageFont.truetype(_MATPLOTLIB / "fonts/ttf/DejaVuSerif.ttf", 18), 84
        ),
    }


def _page(
    documented: object, font: PIL.ImageFont.FreeTypeFont | PIL.ImageFont.ImageFont, columns: int
) -> PIL.Image.Image:
    page = PIL.Image.new("RGB", (900, 1200), "white")
    text = textwrap.fill(" ".join(pydoc.getdoc(documented).split()), columns)
    PIL.ImageDraw.Draw(page).multiline_text((50, 50), text, "black", font, spacing=9)
    return page


def _chart() -> PIL.Image.Image:
    canvas = FigureCanvasAgg(Figure(figsize=(8, 6)))
    axes = canvas.figure.subplots()
    axes.plot(np.random.default_rng(0).normal(size=(60, 3)).cumsum(axis=0), label=["north", "south", "west"])
    axes.set(title="Rainfall against the mean", xlabel="day", ylabel="mm")
    axes.legend()
    canvas.draw()
    return PIL.Image.fromarray(np.asarray(canvas.buffer_rgba()))
