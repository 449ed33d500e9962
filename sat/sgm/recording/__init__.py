"""Recording what a function asks of PyTorch, and replaying that without the function's Python."""

from sgm.recording.marks import cached_constant, call, call_with_addresses, is_recording, open_operator
from sgm.recording.trees import Composite, Handle

__all__ = [
    "Composite",
    "Handle",
    "cached_constant",
    "call",
    "call_with_addresses",
    "is_recording",
    "open_operator",
]
