"""Regular languages over characters: patterns, and the automata that they compile to."""
