"""The strings and numbers that a schema admits, as automata."""
