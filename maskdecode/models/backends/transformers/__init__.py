"""transformers under the mask: `Decoder`'s back end, and the processor for `generate`."""

from maskdecode.spec.dependencies import require_installed

require_installed("The processor for `generate`", "torch", "transformers")
