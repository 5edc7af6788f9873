"""Reads a schema in any dialect as draft 2020-12, and follows its references."""
