"""Finds the parts of a schema that nothing satisfies, or that limit nothing."""
