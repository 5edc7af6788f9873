"""Vocabularies: a reader for each kind of tokenizer, and the arrays that the kernels read."""
