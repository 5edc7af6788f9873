"""Constrained tool calling: keep every tool in the prompt and mask the logits."""
