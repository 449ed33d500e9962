"""The log line that explains why a first call is slow."""

import logging

import triton

logger = logging.getLogger(__name__)


def announce_compiling():
    """Say so, once, when Triton compiles a kernel of ours that its cache on disk lacks."""
    others = triton.knobs.compilation.listener
    said = False

    def listen(*, src, cache_hit, **details):
        nonlocal said
        module = getattr(getattr(src, "fn", None), "__module__", "")
        if module.startswith(__package__) and not cache_hit and not said:
            said = True
            logger.warning(
                "Compiling GPU kernels, so this call is slow. Triton keeps them in %s for later runs.",
                triton.knobs.cache.dir,
            )
        if others is not None:
            others(src=src, cache_hit=cache_hit, **details)

    triton.knobs.compilation.listener = listen
