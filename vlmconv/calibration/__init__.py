"""Runs a model on the user's images or sounds, and measures what rounding and the choice of types need."""

from vlmconv.calibration.measuring import calibrate

__all__ = ["calibrate"]
