"""Where an adapter keeps its batches."""

from maskdecode.runtime.devices import mask_device

__all__ = ["mask_device"]
