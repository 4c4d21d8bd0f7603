"""MiniCPM-V 2.5 to 4.5, and the vision encoder of MiniCPM-o: the models with a resampler."""
