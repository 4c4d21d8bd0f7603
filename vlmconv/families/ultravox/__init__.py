"""Ultravox from v0.5 on, with its own Whisper encoder or the one that its config names."""
