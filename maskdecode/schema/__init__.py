"""From JSON Schema, through a normal form, to the tables that the kernels read."""
