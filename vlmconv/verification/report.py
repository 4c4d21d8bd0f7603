"""One self-contained page: the verdict, the error of each token over the image, and the error by block."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
import PIL.Image

from vlmconv.running.media import Image
from vlmconv.text import printable
from vlmconv.verification.comparison import Comparison
from vlmconv.verification.metrics import Values
from vlmconv.verification.results import EncoderCheck, Stage, VerifyResult

# From well below the limit, through yellow at it, to the worst token.
_COLOURS = np.array([(25, 85, 200), (60, 190, 200), (255, 225, 80), (240, 90, 10), (150, 0, 40)])
_MOST_BARS = 180


def render(result: VerifyResult, comparisons: Sequence[Comparison]) -> str:
    verdict = "Passed" if result.passed else "Failed"
    body = [
        f'<h1><span class="{"pass" if result.passed else "fail"}">{verdict}</span> {_text(result.file.name)}</h1>',
        f'<p class="soft">Run in {_text(result.runtime)}, against {_text(result.source)}</p>',
        *(part for comparison in comparisons for part in _section(comparison)),
    ]
    page = Template(files(__package__).joinpath("report.html").read_text("utf-8"))
    return page.substitute(title=f"{verdict}: {_text(result.file.name)}", body="\n".join(body))


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _section(comparison: Comparison) -> Iterator[str]:
    check = comparison.check
    yield f"<h2>{_text(check.modality.capitalize())}: {_text(check.input)}, in {_text(check.reference)}</h2>"
    if check.diagnosis:
        yield f'<p class="note fault">{_text(check.diagnosis.message)}</p>'
    for known in check.known_differences:
        words = f"{_text(known.explanation)} {_text(known.advice)}"
        yield f'<p class="note"><b>Known difference: {_text(known.name)}.</b> {words}</p>'
    yield "<dl>"
    yield from (f"<div><dt>{_text(name)}</dt><dd>{_text(value)}</dd></div>" for name, value in _figures(check).items())
    yield "</dl>"
    if check.compared_tokens:
        yield "<h3>Relative error by token</h3>"
        yield from _tokens(comparison)
    output = [] if check.relative_error is None else [Stage("output", check.relative_error)]
    if stages := [*check.stages, *output]:
        yield "<h3>Relative error by block</h3>"
        short = {"preprocessing": "input", "embeddings": "stem", "output": "out"}
        yield _chart(
            stages, [short.get(stage.name, stage.name.removeprefix("block ")) for stage in stages], check.limit
        )


def _figures(check: EncoderCheck) -> dict[str, str]:
    def number(value: float | None, form: str) -> str:
        return "none" if value is None else format(value, form)

    return {
        "Relative error": number(check.relative_error, ".1e"),
        f"Limit for {check.stored_type}": f"{check.limit:.1e}",
        "Lowest cosine": number(check.min_cosine, ".6f"),
        "Mean cosine": number(check.mean_cosine, ".6f"),
        "Tokens: file, model": f"{check.tokens}, {check.reference_tokens}",
        "Tokens compared": str(check.compared_tokens),
    }


def _tokens(comparison: Comparison) -> Iterator[str]:
    errors, limit, media = comparison.token_errors, comparison.check.limit, comparison.trial.media
    boxes = comparison.reference.boxes(comparison.trial) if isinstance(media, Image) else None
    if boxes is None or len(boxes) != len(errors):
        groups = np.array_split(np.flatnonzero(~np.isnan(errors)), min(comparison.check.compared_tokens, _MOST_BARS))
        worst = [group[errors[group].argmax()] for group in groups if len(group)]
        yield _chart([Stage(f"token {token}", errors[token]) for token in worst], list(map(str, worst)), limit)
        return
    # An overview and its tiles cover the same pixels, so tokens of each size get a picture of their own.
    shown = np.flatnonzero(~np.isnan(errors) & ~np.isnan(boxes).any(axis=1))
    areas = np.log2(np.prod(boxes[shown, 2:] - boxes[shown, :2], axis=1)).round(1)
    stops = _stops(errors[~np.isnan(errors)], limit)
    width, height = media.size
    frame = f"aspect-ratio: {width} / {height}; max-width: {max(420 * width // height, 8)}px"
    yield f'<div class="maps" style="--picture: url({_picture(media)})">'
    for area in np.unique(areas):
        tokens = shown[areas == area]
        yield f'<figure><div class="map" style="{frame}">'
        yield '<svg viewBox="0 0 1 1" preserveAspectRatio="none" fill-opacity=".55" role="img">'
        for token in tokens:
            left, top, right, bottom = boxes[token]
            place = f'x="{left:.5f}" y="{top:.5f}" width="{right - left:.5f}" height="{bottom - top:.5f}"'
            title = f"<title>token {token}: {errors[token]:.1e}</title>"
            yield f'<rect {place} fill="{_colour(errors[token], stops)}">{title}</rect>'
        span = f"{errors[tokens].min():.1e} to {errors[tokens].max():.1e}"
        yield f"</svg></div><figcaption>{len(tokens)} tokens, error {span}</figcaption></figure>"
    gradient = ", ".join(_colour(error, stops) for error in np.geomspace(stops[0], stops[-1], 24))
    yield f'</div><div class="scale soft">{stops[0]:.0e}'
    yield f'<i style="background: linear-gradient(90deg, {gradient})"></i>'
    yield f"{stops[-1]:.0e}. Yellow is the limit.</div>"


def _stops(errors: Values, limit: float) -> list[float]:
    """The error of each colour. The reds stretch over the errors found, to show a pattern even where all fail."""
    worst = max(float(errors.max()), 10 * limit)
    orange = min(max(float(errors.min()), math.sqrt(limit * worst)), worst / 2)
    return [limit / 10, limit / 2.5, limit, orange, worst]


def _colour(error: float, stops: Sequence[float]) -> str:
    position = math.log(max(error, stops[0]))
    return "#" + "".join(f"{round(np.interp(position, np.log(stops), channel)):02x}" for channel in _COLOURS.T)


def _picture(image: Image) -> str:
    """In grey, so that its own colours do not read as errors."""
    picture, buffer = PIL.Image.fromarray(image.pixels).convert("L"), io.BytesIO()
    picture.thumbnail((900, 900))
    picture.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _chart(bars: Sequence[Stage], labels: Sequence[str], limit: float) -> str:
    """Bars on a logarithmic scale from 1e-6 to 1."""
    left, right, top, bottom = 44, 920, 10, 170

    def y(error: float) -> float:
        return float(np.interp(math.log10(max(error, 1e-9)), (-6, 0), (bottom, top)))

    parts = []
    for power in range(-6, 1):
        level = y(10.0**power)
        parts.append(f'<line x1="{left}" x2="{right}" y1="{level:.1f}" y2="{level:.1f}"/>')
        parts.append(f'<text x="{left - 6}" y="{level + 4:.1f}" text-anchor="end">1e{power}</text>')
    step, every = (right - left) / len(bars), math.ceil(len(bars) / 28)
    for index, (bar, label) in enumerate(zip(bars, labels, strict=True)):
        x, height = left + (index + 0.5) * step, max(bottom - y(bar.error), 1)
        place = f'x="{x - 0.35 * step:.1f}" y="{bottom - height:.1f}" width="{0.7 * step:.1f}" height="{height:.1f}"'
        title = f"<title>{_text(bar.name)}: {bar.error:.1e}</title>"
        parts.append(f'<rect class="{"over" if bar.error >= limit else ""}" {place}>{title}</rect>')
        if index % every == 0:
            parts.append(f'<text x="{x:.1f}" y="{bottom + 16}" text-anchor="middle">{_text(label)}</text>')
    parts.append(f'<line class="limit" x1="{left}" x2="{right}" y1="{y(limit):.1f}" y2="{y(limit):.1f}"/>')
    parts.append(f'<text x="{right + 6}" y="{y(limit) + 4:.1f}">limit</text>')
    return f'<div class="scroll"><svg class="chart" viewBox="0 0 960 192" role="img">{"".join(parts)}</svg></div>'
