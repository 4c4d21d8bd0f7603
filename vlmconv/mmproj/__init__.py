"""The GGUF format, for mmproj and text files alike: keys, tensor types, the reader, and the C kernels."""
