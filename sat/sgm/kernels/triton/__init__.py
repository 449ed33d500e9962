"""The Triton backend. `programs` holds the kernels, `operators` launches them, and `backend` calls those.

Only `programs` imports Triton, and only a launch imports `programs`, so meta tensors run without it.
"""
