"""The logits processor for transformers' `generate`."""

from maskdecode.spec.dependencies import require_installed

require_installed("The processor for `generate`", "torch", "transformers")
