"""Where an adapter keeps its batches."""

import torch

from maskdecode.guide import Guide
from maskdecode.runtime.batches import devices


def mask_device(logits_device: torch.device, guide: Guide) -> torch.device | str:
    return devices.mask_device(logits_device, guide.engine)
