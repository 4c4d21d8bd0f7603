"""`preprocess` on files as people have them. Each family's geometry is checked with that family."""

import shutil

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import vlmconv
from testkit.families import gemma4 as gemma4_kit
from testkit.families import llava as llava_kit
from testkit.families import qwen as qwen_kit
from testkit.families import smolvlm as smolvlm_kit
from testkit.harness import Case, Workbench, image
from testkit.support import edited, process
from vlmconv.exporting.layout import SUMS, sums_text
from vlmconv.mmproj.metadata import string, u32
from vlmconv.preprocessing import steps
from vlmconv.preprocessing.saved_settings import SETTINGS_FILE, settings_text
from vlmconv.verification.resizing import width_first


def photo(width=90, height=50, seed=0):
    return PIL.Image.fromarray(image(width, height, seed).pixels)


def pixels(file, picture, **options):
    return np.asarray(vlmconv.preprocess(file, picture, **options).images[0].image)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return Workbench(Case("crops", llava_kit.LLAVA), tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def padding(tmp_path_factory):
    settings = {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    tiny = llava_kit.LLAVA.but(settings, "preprocessor_config.json")
    return Workbench(Case("pads", tiny), tmp_path_factory.mktemp("pads"))


def test_the_command(cli, mmproj, tmp_path):
    photo().save("a.jpg")
    outcome = cli("preprocess", mmproj, "a.jpg", "--output", "out.png")
    assert outcome.status == 0 and "90x50" in outcome.out and "not exact: overview" in outcome.out
    (data,) = cli("preprocess", mmproj, "a.jpg", "-o", "out.png", "--json").json["images"]
    assert data["size"] == [112, 56] == list(PIL.Image.open("out.png").size) and data["scale"] == [90 / 112, 50 / 56]
    assert np.array_equal(np.asarray(PIL.Image.open("out.png")), pixels(mmproj, PIL.Image.open("a.jpg")))


def test_it_loads_no_torch(mmproj, tiny, tmp_path):
    photo().save(tmp_path / "a.jpg")
    call = f"vlmconv.preprocess({str(mmproj)!r}, 'a.jpg', source={str(tiny.save())!r})"
    code = f"import sys, vlmconv; {call}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    outcome = process("-c", code, cwd=tmp_path)
    assert outcome.status == 0, outcome.err


def test_a_folder(mmproj, tmp_path):
    for seed, name in enumerate(("b10.webp", "b2.TIFF", "a.jpg", "a.png", ".hidden.png")):
        photo(seed=seed).save(tmp_path / name)
    (tmp_path / "live.mov").write_bytes(b"ftyp")
    (tmp_path / "film.mpg").write_bytes(b"\0\0\1\xba")
    result = vlmconv.preprocess(mmproj, tmp_path, tmp_path / "out", threads=3)
    assert [done.output.name for done in result.images] == ["a.jpg.png", "a.png.png", "b2.png", "b10.png"]
    assert all(np.array_equal(PIL.Image.open(done.output), pixels(mmproj, done.input)) for done in result.images)
    assert "film.mpg, live.mov" in result.notes[-1]


def test_a_second_run_into_the_same_folder_gives_the_same(mmproj, tmp_path):
    photo().save(tmp_path / "a.jpg")
    first, second = (vlmconv.preprocess(mmproj, tmp_path, tmp_path) for _ in range(2))
    assert first == second and sorted(path.name for path in tmp_path.iterdir()) == ["a.jpg", "a.png"]


def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, mmproj, tmp_path):
    photo().save("~nobody-has-this-name.jpg")
    assert cli("preprocess", mmproj, "~nobody-has-this-name.jpg", "-o", "~nor-this").status == 0
    assert (tmp_path / "~nor-this" / "~nobody-has-this-name.png").exists()


def test_a_pillow_image_is_not_changed(mmproj):
    picture = photo(112, 56)
    picture.info["comment"] = "mine"
    (done,) = vlmconv.preprocess(mmproj, picture).images
    assert done.exact and done.image is not picture and picture.info and done.image.tobytes() == picture.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "mpo", "png", "webp", "tiff"])
def test_the_orientation_tag(mmproj, tmp_path, suffix):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photo().transpose(PIL.Image.Transpose.ROTATE_90).save(tmp_path / f"a.{suffix}", exif=exif, quality=95)
    (done,) = vlmconv.preprocess(mmproj, tmp_path / f"a.{suffix}", tmp_path / "out").images
    written = PIL.Image.open(done.output)
    assert done.original_size == (90, 50) and not written.getexif()
    assert np.abs(np.asarray(written, int) - pixels(mmproj, photo())).mean() < 10


@pytest.mark.parametrize("orientation", range(10))
def test_turning_late_changes_no_pixel(mmproj, orientation):
    picture = photo(173, 301)
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    picture.info["exif"] = exif.tobytes()
    assert np.array_equal(pixels(mmproj, picture), pixels(mmproj, PIL.ImageOps.exif_transpose(picture)))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "1", "CMYK"])
def test_flattening_is_that_of_transformers(mmproj, mode, tmp_path):
    from transformers.image_transforms import convert_to_rgb
    from transformers.image_utils import load_image

    picture = photo(56, 56).convert(mode)
    if mode.endswith("A"):
        picture.putalpha(photo(56, 56, 1).convert("L"))
    elif mode == "P":
        picture.info["transparency"] = picture.getpixel((0, 0))
    picture.save(path := tmp_path / ("a.tif" if mode == "CMYK" else "a.png"))
    assert np.array_equal(pixels(mmproj, path), load_image(str(path)))
    assert np.array_equal(pixels(mmproj, picture), load_image(str(path)))
    assert np.array_equal(pixels(mmproj, path, background="white"), convert_to_rgb(picture, return_numpy=True))


def test_a_background(mmproj):
    clear = PIL.Image.new("RGBA", (56, 56), (9, 9, 9, 0))
    for background in ("#102030", (16, 32, 48)):
        assert pixels(mmproj, clear, background=background)[0, 0].tolist() == [16, 32, 48]
    for background in ("whiet", "#10203040", (1, 2), (1, 2, 300), 7):
        with pytest.raises(vlmconv.UsageError, match="give an opaque colour"):
            pixels(mmproj, clear, background=background)


def test_every_page_of_a_tiff(mmproj, tmp_path):
    pages = [photo(), photo(40, 70, 1).convert("L"), photo(60, 60, 2)]
    thumbnail = photo(9, 5)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    pages[0].save(tmp_path / "scan.tif", save_all=True, append_images=[thumbnail, *pages[1:]])
    pages[0].save(tmp_path / "film.gif", save_all=True, append_images=[photo(seed=3)])
    done = vlmconv.preprocess(mmproj, tmp_path, tmp_path / "out").images
    assert [image.output.stem for image in done] == ["film", "scan-page1", "scan-page2", "scan-page3"]
    assert [image.page for image in done] == [None, 1, 2, 3]
    for result, page in zip(done[1:], pages, strict=True):
        assert np.array_equal(PIL.Image.open(result.output), pixels(mmproj, page))
    with pytest.raises(vlmconv.UsageError, match="3 images must be a folder"):
        vlmconv.preprocess(mmproj, tmp_path / "scan.tif", tmp_path / "one.png")


def test_heic_from_a_phone_held_sideways(cli, mmproj, tmp_path):
    import pillow_heif

    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    sideways = photo(96, 64).transpose(PIL.Image.Transpose.ROTATE_90)
    (tmp_path / "in").mkdir()
    pillow_heif.encode(
        "RGB", sideways.size, sideways.tobytes(), tmp_path / "in/a.HEIC", exif=exif.tobytes(), quality=95
    )
    outcome = process("-m", "vlmconv", "preprocess", mmproj, "in", "-o", "out", cwd=tmp_path)
    assert outcome.status == 0, outcome.err
    assert np.abs(np.asarray(PIL.Image.open("out/a.png"), int) - pixels(mmproj, photo(96, 64))).mean() < 10
    assert vlmconv.tokens(mmproj, image="in/a.HEIC").tokens


def test_a_result_replaces_only_that_of_the_same_image(cli, mmproj, tmp_path):
    """A camera starts its numbers again, so the path is the same too."""
    photo().save("001.jpg")
    assert cli("preprocess", mmproj, "001.jpg", "-o", "out").status == 0
    assert cli("preprocess", mmproj, "001.jpg", "-o", "out", "--background", "red").status == 0
    first = (tmp_path / "out/001.png").read_bytes()
    photo(seed=1).save("001.jpg")
    assert "another input" in cli("preprocess", mmproj, "001.jpg", "-o", "out").err
    assert (tmp_path / "out/001.png").read_bytes() == first
    assert cli("preprocess", mmproj, "001.jpg", "-o", "out/001.png").status == 0
    assert (tmp_path / "out/001.png").read_bytes() != first


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm"])
def test_16_bits_give_what_8_do(mmproj, tmp_path, name):
    grey = photo().convert("L")
    PIL.Image.fromarray(np.asarray(grey, np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(pixels(mmproj, tmp_path / name), pixels(mmproj, grey))


@pytest.mark.parametrize(("name", "exif"), [("a.png", b"not a header"), ("a.webp", b"II*\0\xff\xff")])
def test_damaged_metadata_turns_nothing(mmproj, tmp_path, name, exif):
    photo().save(tmp_path / name, exif=b"Exif\0\0" + exif, lossless=True)
    assert np.array_equal(pixels(mmproj, tmp_path / name), pixels(mmproj, photo()))


def test_a_pillow_image_that_cannot_be_read(mmproj):
    closed = photo()
    closed.close()
    for picture in (closed, PIL.Image.new("La", (9, 9))):
        with pytest.raises(vlmconv.UsageError, match="cannot read the Pillow image"):
            vlmconv.preprocess(mmproj, picture)


@pytest.mark.parametrize("size", [(400, 300), (300, 420)])
def test_boxes_map_back(mmproj, llava, padding, size):
    picture, box = PIL.Image.new("RGB", size), (120, 140, 220, 200)
    picture.paste((255, 255, 255), box)
    for file, source in ((mmproj, None), (llava.file(), llava.source), (padding.file(), padding.source)):
        (done,) = vlmconv.preprocess(file, picture, source=source).images
        found = done.image.convert("L").point(lambda value: 255 * (value > 200)).getbbox()
        assert done.to_original(found) == pytest.approx(box, abs=max(done.scale))


def test_what_only_the_source_knows(padding):
    (guessed,), (told,) = (vlmconv.preprocess(padding.file(), photo(), source=s).images for s in (None, padding.source))
    assert not guessed.exact and "--source" in guessed.remains[0].advice and guessed.offset[0] > 0
    assert told.exact and told.offset == (0, -20)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"shortest_edge": 61}},
        {"size": {"shortest_edge": 31}},
        {"size": {"height": 61, "width": 33}},
        {"do_center_crop": False},
        {"do_resize": False},
        {"size": {"shortest_edge": 50, "longest_edge": 60}},
        {"image_processor_type": "LlavaImageProcessor", "do_pad": True, "size": {"shortest_edge": 61}},
    ],
    ids=str,
)
def test_exact_means_the_pixels_of_transformers(llava, settings):
    """An exported folder's settings reach the geometry without the converter's checks."""
    import transformers

    stated = {**llava.checkpoint.processor("image").data, **settings}
    (llava.folder / SUMS).write_text(
        sums_text({shutil.copy(llava.file(), llava.folder / "mmproj-a.gguf").name: "0" * 64})
    )
    (llava.folder / SETTINGS_FILE).write_text(settings_text({}, stated))
    done = vlmconv.Preprocessor(llava.folder)(picture := photo(93, 50))
    kind = transformers.LlavaImageProcessorPil if "do_pad" in settings else transformers.CLIPImageProcessorPil
    with width_first():
        (expected,) = kind.from_dict(stated)(picture, do_rescale=False, do_normalize=False).pixel_values
    assert done.exact == np.array_equal(np.asarray(done.image).transpose(2, 0, 1), expected)
    assert done.exact == ("do_center_crop" not in settings and "longest_edge" not in settings.get("size", ()))


@pytest.mark.parametrize("settings", [{"do_center_crop": True}, {"do_pad": True, "pad_size": 99}, {"do_resize": False}])
def test_a_setting_that_is_not_followed_is_not_exact(mmproj, tmp_path, settings):
    (tmp_path / SUMS).write_text(sums_text({shutil.copy(mmproj, tmp_path / "mmproj-a.gguf").name: "0" * 64}))
    assert vlmconv.Preprocessor(tmp_path)(photo(56, 56)).exact
    (tmp_path / SETTINGS_FILE).write_text(settings_text({}, settings))
    (left,) = vlmconv.Preprocessor(tmp_path)(photo(56, 56)).remains
    assert left.explanation.endswith(list(settings)[-1])


def test_the_filter_of_the_source(mmproj, tiny):
    tiny.processor["resample"] = 0
    expected = photo(50, 50).resize((56, 56), PIL.Image.Resampling.NEAREST)
    assert np.array_equal(pixels(mmproj, photo(50, 50), source=tiny.save()), expected)
    assert "bicubic; --source" in vlmconv.preprocess(mmproj, photo()).notes[0]
    with pytest.raises(vlmconv.VlmconvError, match="resample"):
        vlmconv.preprocess(mmproj, photo(), source=tiny.folder, set={"resample": "smooth"})


@pytest.mark.parametrize(
    ("module", "keys"), [(qwen_kit, ("image_min_pixels", "image_max_pixels")), (smolvlm_kit, ("preproc_image_size",))]
)
def test_a_file_that_lacks_the_limits(module, keys, llava, tmp_path):
    bench = Workbench(module.CASES[0], tmp_path)
    old = edited(bench.file(), tmp_path / "old.gguf", {f"clip.vision.{key}": None for key in keys})
    with pytest.raises(vlmconv.UsageError, match="name its checkpoint with --source"):
        vlmconv.preprocess(old, photo())
    with pytest.raises(vlmconv.UsageError, match="is not the file's source"):
        vlmconv.preprocess(old, photo(), source=llava.source)
    assert np.array_equal(pixels(old, photo(), source=bench.source), pixels(bench.file(), photo()))


def test_flags(cli, tmp_path):
    file = Workbench(gemma4_kit.CASES[0], tmp_path).file()
    photo().save("a.png")
    needs = {70: "--image-min-tokens 1", 1120: "-ub 1120", 2240: "--image-max-tokens 2240 -ub 2240 -b 2240"}
    for budget, flags in needs.items():
        other = edited(file, tmp_path / "other.gguf", {"vlmconv.processor.max_soft_tokens": u32(budget)})
        assert f"Run llama.cpp with {flags}" in cli("preprocess", other, "a.png", "-o", "out.png").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png", "-o", "a.png", "--force"], "is an input"),
        (["a.png", "-o", ".", "--force"], "is an input"),
        (["a.png", "-o", "link.png", "--force"], "is an input"),
        (["a.png", "-o", "b.png"], "has no record of writing it"),
        (["a.png", "-o", "out.jpg"], "a .png, which keeps every pixel"),
        (["a.png", "b.png", "-o", "out.png"], "2 images must be a folder"),
        (["a.png", "link.png", "a.png", "-o", "out"], "would share a name"),
        (["a.png", "absent.png", "-o", "out"], "cannot read absent.png"),
        (["a.png", "text.png", "-o", "out"], "cannot read text.png as an image"),
        (["cut.png", "-o", "out"], "cannot read cut.png as an image"),
        (["bad.avif", "-o", "out"], "cannot read bad.avif as an image"),
        (["empty", "-o", "out"], "holds no image"),
        (["a.png", "-o", "out", "--base", "x"], "--base can only go with --source"),
    ],
)
def test_bad_input_changes_nothing(cli, mmproj, tmp_path, arguments, message):
    for name in ("a.png", "b.png"):
        photo().save(name)
    (tmp_path / "link.png").symlink_to("a.png")
    (tmp_path / "text.png").write_text("no image")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:2000])
    photo().save("bad.avif")
    (tmp_path / "bad.avif").write_bytes((tmp_path / "bad.avif").read_bytes().replace(b"av01", b"av02"))
    (tmp_path / "empty").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    outcome = cli("preprocess", mmproj, *arguments)
    assert outcome.status == 2 and message in outcome.err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 11000, 60000])
def test_a_huge_image_is_refused_by_its_header(mmproj, tmp_path, side):
    (tmp_path / "huge.ppm").write_bytes(f"P6 {side} {side} 255 ".encode())
    with pytest.raises(vlmconv.UsageError, match=f"above the limit of {steps.MAX_PIXELS // 10**6} megapixels"):
        vlmconv.preprocess(mmproj, tmp_path / "huge.ppm")


def test_a_sliver_is_not_padded_to_gigabytes(padding):
    with pytest.raises(vlmconv.UsageError, match=r"50000x50000\) is above the limit"):
        vlmconv.preprocess(padding.file(), PIL.Image.new("RGB", (50000, 2)), source=padding.source)


def test_a_sliver_is_not_enlarged_on_the_way_to_a_small_size(mmproj):
    with pytest.raises(vlmconv.UsageError, match=r"56x2000000\) is above the limit"):
        vlmconv.preprocess(mmproj, PIL.Image.new("L", (1, 2_000_000)))


def test_an_unknown_projector_type(mmproj, tmp_path):
    unknown = edited(mmproj, tmp_path / "a.gguf", {"clip.projector_type": string("future")})
    with pytest.raises(vlmconv.UsageError, match="does not know how models of projector type 'future'"):
        vlmconv.preprocess(unknown, photo())


def test_a_warning_ends_with_the_command_if_that_cures_it(llava, tmp_path):
    tiled = Workbench(Case("tiled", llava_kit.NEXT), tmp_path)
    for bench, cured in ((llava, True), (tiled, False)):
        warnings = vlmconv.plan(bench.source, set={"resample": 2}, accept="all").warnings
        (line,) = (line for line in warnings if "filter" in line)
        assert line.endswith("`vlmconv serve MMPROJ --source SOURCE --upstream URL`") == cured
        assert ("pads an image to a square" in line) == cured
        assert sum("vlmconv serve" in each for each in warnings) == cured
