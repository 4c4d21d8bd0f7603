"""One self-contained page: the verdict, what each side saw, and the error by token and by layer."""

import base64
import io
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
import PIL.Image

from vlmconv.core.text import counted, printable, some
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.runtime.media import Image
from vlmconv.verification.encoder import Comparison
from vlmconv.verification.metrics import Values
from vlmconv.verification.report import views, wording
from vlmconv.verification.report.paths import without_paths
from vlmconv.verification.results import Stage, VerifyResult

# From well below the limit, through yellow at it, to the worst token.
_COLOURS = np.array([(25, 85, 200), (60, 190, 200), (255, 225, 80), (240, 90, 10), (150, 0, 40)])
_MOST_BARS = 180
_MOST_VIEWS = 36
_CLASSES = {True: "pass", False: "fail", None: ""}


def render(result: VerifyResult, figures: Sequence[str], locations: Collection[object]) -> str:
    """`figures` are those of each check. The page has only the last part of each of `locations`."""

    def text(value: object) -> str:
        return _text(without_paths(str(value), locations))

    def cards(topics: Iterable[wording.Topic]) -> Iterator[str]:
        yield "<dl>"
        for title, short, good, details in topics:
            yield f'<div><dt>{text(title)}</dt><dd class="{_CLASSES[good]}">{text(short)}</dd>'
            yield from (f'<dd class="detail">{text(detail)}</dd>' for detail in details)
            yield "</div>"
        yield "</dl>"

    outcome, good = wording.outcome(result), None if result.passed and result.status != "pass" else result.passed
    summary = wording.last_line(result).removeprefix(f"{outcome}: ")
    body = [
        f'<h1><span class="{_CLASSES[good]}">{outcome}</span> {text(result.file.name)}</h1>',
        f"<p>{text(summary)}.</p>",
        f'<p class="soft">Run in {text(result.runtime)}, against transformers {text(result.transformers)}</p>',
        *(f'<p class="soft">Not checked: {text(sentence)}</p>' for sentence in result.not_checked),
    ]
    for check, drawn in zip(result.checks, figures, strict=True):
        body.append(f"<h2>{text(check.modality.capitalize())}: {text(check.path or 'generated')}</h2>")
        body.append(f'<p class="soft">{text(check.input)}, compared with {text(check.reference)}</p>')
        body += [*cards(wording.encoder_topics(check, result)), drawn]
    if topics := list(wording.text_topics(result)):
        body += ["<h2>Text model</h2>", *(part for topic in topics for part in cards([topic]))]
    page = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    return page.substitute(title=f"{outcome}: {text(result.file.name)}", body="\n".join(body))


def figures_of(comparison: Comparison, geometry: Geometry | None = None) -> str:
    return "\n".join(_figures(comparison, geometry))


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _figures(comparison: Comparison, geometry: Geometry | None) -> Iterator[str]:
    check, model = comparison.check, comparison.run.model
    if isinstance(model.media, Image) and model.in_libmtmd and check.delivery.tokens:
        pictures, remark = views.of_model(comparison.run, geometry)
        yield '<div class="maps">'
        yield from _seen("What llama.cpp saw", views.of_runtime(comparison.run), "")
        yield from _seen("What the model saw", pictures, remark)
        yield "</div>"
    if check.delivery.paired_error is not None:
        yield "<h3>Relative error by token, as stored</h3>"
        yield from _tokens(comparison)
    found = check.correctness
    output = [] if found.relative_error is None else [Stage("output", found.relative_error)]
    if stages := [*found.stages, *output]:
        yield f"<h3>Relative error by layer, without rounding, on a {_text(found.input)}</h3>"
        labels = {"preprocessing": "input", "embeddings": "embed", "output": "out"}
        yield _chart(
            stages, [labels.get(stage.name, stage.name.removeprefix("block ")) for stage in stages], found.limit
        )


def _seen(title: str, pictures: Sequence[PIL.Image.Image], remark: str) -> Iterator[str]:
    """A single view is shown large, and tiles small."""
    side = 420 if len(pictures) == 1 else 140
    yield f'<figure><h3>{title}</h3><div class="seen">'
    for number, picture in enumerate(pictures[:_MOST_VIEWS], 1):
        width = max(side * picture.width // max(picture.size), 1)
        frame = f"width: {width}px; aspect-ratio: {picture.width} / {picture.height}"
        style = f"{frame}; --picture: url({_data_url(picture, 2 * side)})"
        yield f'<div class="map" style="{style}" role="img" aria-label="{title}, view {number}"></div>'
    sizes = some(dict.fromkeys("{}x{}".format(*picture.size) for picture in pictures))
    caption = ", ".join(filter(None, (f"{counted(len(pictures), 'view')} of {sizes}", remark)))
    yield f"</div><figcaption>{_text(caption)}</figcaption></figure>"


def _tokens(comparison: Comparison) -> Iterator[str]:
    errors, limit, trial = comparison.token_errors, comparison.check.cost.usual_error, comparison.run.trial
    media = trial.media
    boxes = comparison.run.model.reference.boxes(trial) if isinstance(media, Image) else None
    if boxes is None or len(boxes) != len(errors):
        compared = np.flatnonzero(~np.isnan(errors))
        groups = np.array_split(compared, min(len(compared), _MOST_BARS))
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
    yield f"{stops[-1]:.0e}. Yellow is what this type seldom exceeds.</div>"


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
    return _data_url(PIL.Image.fromarray(image.pixels).convert("L"), 900)


def _data_url(picture: PIL.Image.Image, side: int) -> str:
    picture, buffer = picture.copy(), io.BytesIO()
    picture.thumbnail((side, side))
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
