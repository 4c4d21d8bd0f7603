"""The understanding side of Janus and Janus-Pro, in DeepSeek's layout and in transformers'."""
