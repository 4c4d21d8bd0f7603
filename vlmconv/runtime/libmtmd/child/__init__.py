"""The process that holds llama.cpp's libraries. It runs on the standard library alone, to start in milliseconds.

It is imported as a package of its own, without vlmconv, so its modules import each other relatively.
"""
