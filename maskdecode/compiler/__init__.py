"""Shapes and a format, to a `Program`."""
