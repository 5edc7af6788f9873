"""Multiplies a schema out into unions of shapes. `normal.py` lists the steps."""
