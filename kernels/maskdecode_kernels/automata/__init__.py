"""Makes automata deterministic and minimal, and writes their records, as a schema compiles."""
