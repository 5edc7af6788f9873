"""The logits processor for transformers' `generate`. `Guide.processor` makes one."""

from maskdecode.generate.processor import Processor

__all__ = ["Processor"]
