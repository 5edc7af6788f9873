"""Runs a model under the mask: `Decoder`, and a back end for each library."""
