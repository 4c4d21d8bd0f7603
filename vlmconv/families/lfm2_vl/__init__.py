"""LFM2-VL and LFM2.5-VL."""
