"""Runs a model on the user's images or audio, and measures activation statistics (an imatrix) and sensitivities."""

from vlmconv.quant.calibration.measuring import calibrate

__all__ = ["calibrate"]
