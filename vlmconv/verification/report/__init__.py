"""A result in words, for the terminal and for the HTML page."""
