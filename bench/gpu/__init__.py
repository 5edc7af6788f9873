"""`python -m bench.gpu`: everything that is run on a GPU, with no network."""
