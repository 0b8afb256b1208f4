"""The Triton kernels, each beside the function that launches it.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. So whatever
changes from step to step is read from memory, is a size of the grid, or is in `do_not_specialize`.
Arithmetic is in float32, and offsets that grow with the batch or the cache are 64-bit.
"""
