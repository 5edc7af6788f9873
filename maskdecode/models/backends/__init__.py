"""What depends on the library that runs a model. Nothing here names a guide."""
