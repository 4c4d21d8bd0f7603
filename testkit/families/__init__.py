"""Each family's generated checkpoints, and in `CASES` what to try on them."""
