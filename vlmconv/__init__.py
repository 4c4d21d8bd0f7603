"""Turn Hugging Face vision- and audio-language checkpoints into llama.cpp's mmproj GGUF files.

The names in `__all__` are the public interface; everything else may change. Each is imported on first use.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
