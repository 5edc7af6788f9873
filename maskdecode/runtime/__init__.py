"""A program bound to a vocabulary, and the sequences that it masks."""
