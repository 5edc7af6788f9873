"""Tells where the mask overruled a model or stopped a turn, and why."""
