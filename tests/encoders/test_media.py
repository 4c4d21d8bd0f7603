import numpy as np
import PIL.Image
import pytest

from tests.encoders.files import write_image, write_sound, write_video
from vlmconv import UsageError
from vlmconv.runtime.media import Image, Sound, Video

FRAMES = Video.generate(24, 16, 20).frames
EIGHT_OF_TWENTY = [0, 2, 5, 7, 10, 12, 15, 17]


@pytest.fixture(params=["file", "folder"])
def stored(request, tmp_path):
    if request.param == "file":
        return write_video(tmp_path / "clip.mov", FRAMES)
    for index, frame in enumerate(FRAMES):
        write_image(tmp_path / f"frame{index}.png", frame)
    (tmp_path / "notes.txt").write_text("not a frame")
    (tmp_path / "._frame0.png").write_text("nor is this")
    return tmp_path


@pytest.mark.parametrize(("frames", "chosen"), [(None, EIGHT_OF_TWENTY), (3, [0, 6, 13]), (1, [0]), (50, range(20))])
def test_frames_are_sampled_evenly(stored, frames, chosen):
    assert np.array_equal(Video.of(stored, frames).frames, FRAMES[list(chosen)])


def test_a_series_is_taken_whole_unless_frames_are_asked_for():
    assert np.array_equal(Video.of(FRAMES).frames, FRAMES)
    assert np.array_equal(Video.of([PIL.Image.fromarray(frame) for frame in FRAMES], 8).frames, FRAMES[EIGHT_OF_TWENTY])


def test_a_rotated_video_is_turned_upright(tmp_path):
    clip = write_video(tmp_path / "phone.mov", FRAMES[:1], rotation=90)
    expected = PIL.Image.fromarray(FRAMES[0]).transpose(PIL.Image.Transpose.ROTATE_90)
    assert np.array_equal(Video.read(clip).frames[0], expected)


def test_a_playlist_cannot_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.mov", FRAMES)
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile clip.mov\n")
    with pytest.raises(UsageError, match="as video"):
        Video.read("list.txt")


def test_bad_videos(tmp_path):
    with pytest.raises(UsageError, match="holds no frames"):
        Video.of(tmp_path)
    write_sound(tmp_path / "sound.wav", np.zeros(800))
    (tmp_path / "empty.mp4").touch()
    for value, message in [
        (tmp_path / "absent.mp4", "No such file"),
        (tmp_path / "empty.mp4", "as video"),
        (tmp_path / "sound.wav", "no video stream"),
        ([FRAMES[0], FRAMES[1, :8]], "24x16 image and a 24x8 image"),
        ([], "a list of images"),
        (FRAMES[0], "a list of images"),
    ]:
        with pytest.raises(UsageError, match=message):
            Video.of(value)


@pytest.mark.parametrize("value", [FRAMES[0] / 255, FRAMES[0, ..., 0], FRAMES[0, :0], FRAMES, [[1], [1, 2]], 7])
def test_bad_images(value):
    with pytest.raises(UsageError, match="uint8 array"):
        Image.of(value)


@pytest.mark.parametrize("value", [np.zeros((2, 900)), np.zeros(900, np.int16), [0.0, np.nan], []])
def test_bad_sounds(value):
    with pytest.raises(UsageError, match="finite float samples at 16000 Hz"):
        Sound.of(value, 16000)
