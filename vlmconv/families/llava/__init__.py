"""LLaVA-1.5, LLaVA-NeXT, and the image paths of LLaVA-NeXT-Video and Video-LLaVA, in transformers' layout."""
