"""The CUDA driver. A step is two kernels:

1. `advance.advance_rows`, a block for each row, takes the row's token and looks up the new state in a
   cache of masks. It leaves a RowPlan.
2. `masks.mask_rows`, a block for each span of each row, applies the mask. If the cache lacked it, the
   block first works out its own span, so a new state's work is spread over the whole device.

`build` compiles them ahead of time into the `archive`. `launch` runs them, and needs only cuda-bindings.
"""
