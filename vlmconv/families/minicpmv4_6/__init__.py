"""MiniCPM-V 4.6 and 4.7, which have two mergers in place of the resampler."""
