"""A checkpoint's tokenizer as GGUF keys, read from its files without building a tokenizer."""

from vlmconv.text_models.vocabularies.vocabulary import Vocabulary, read_vocabulary

__all__ = ["Vocabulary", "read_vocabulary"]
