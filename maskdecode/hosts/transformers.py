"""The logits processor for transformers' `generate`. `Guide.processor` makes one."""

from maskdecode.models.backends.transformers.processor import Processor

__all__ = ["Processor"]
