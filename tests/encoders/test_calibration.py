import vlmconv
from testkit.harness import audio, image
from tests.encoders.files import write_image, write_sound
from vlmconv.quant.calibration import activations as survey
from vlmconv.quant.calibration import measuring


def test_calibration_measures_in_pytorch_and_lowers_the_error(each, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_PASSES", 4)
    monkeypatch.setattr(measuring, "_PROBES", 1)
    for index in range(3):
        write_image(tmp_path / f"{index}.png", image(90 + 20 * index, 100, seed=index + 5).pixels)
    write_sound(tmp_path / "sound.wav", audio(4, seed=5).samples)
    file = vlmconv.convert(
        each.source, tmp_path / "measured.gguf", outtype="q4_1", calibrate=tmp_path, **each.case.options
    ).path
    measured, plain = (each.checks(path)[0].delivery.residual_error for path in (file, each.file("q4_1")))
    assert measured < plain
