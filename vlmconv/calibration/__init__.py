"""Measures a model in libmtmd on the user's images or sounds, for rounding and for the choice of types."""

from vlmconv.calibration.measuring import calibrate

__all__ = ["calibrate"]
