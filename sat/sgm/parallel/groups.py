"""The context-parallel group: the ranks that share a clip, under the names that CogVideoX gives them."""

from sgm.errors import UserError
from sgm.parallel.distributed import (
    ProcessGroup,
    consecutive_group,
    ensure_process_group,
    global_ranks,
    start_distributed,
    world_state,
)


def initialize_context_parallel(context_parallel_size: int) -> None:
    """Make context groups of that many consecutive ranks. Every rank must call it.

    A model without a plan then splits time over its group.
    """
    device = start_distributed()
    if context_parallel_size == 1:
        ensure_process_group(device)
    world_state().context_group = consecutive_group(context_parallel_size)


def set_context_parallel_group(size: int, group: ProcessGroup) -> None:
    """Adopt a host job's `group` of `size` ranks, such as SAT's model-parallel group."""
    if group.size() != size:
        raise UserError(f"The context group has {group.size()} ranks, not the {size} stated.")
    world_state().context_group = group


def is_context_parallel_initialized() -> bool:
    """Whether this process has a context group."""
    return world_state().context_group is not None


def get_context_parallel_group() -> ProcessGroup:
    """This rank's context group. Raises `UserError` if there is none."""
    group = world_state().context_group
    if group is None:
        raise UserError("There is no context group. Call initialize_context_parallel(size) first.")
    return group


def get_context_parallel_world_size() -> int:
    """The number of ranks in the context group."""
    return get_context_parallel_group().size()


def get_context_parallel_rank() -> int:
    """This process's rank within its context group."""
    return get_context_parallel_group().rank()


def get_context_parallel_group_rank() -> int:
    """Which of the context groups this rank is in: its data-parallel rank."""
    return group_index(get_context_parallel_group())


def group_of_size(size: int) -> ProcessGroup:
    """This rank's group of `size` ranks: the context group if it matches, else consecutive ranks."""
    context = world_state().context_group
    return context if context is not None and context.size() == size else consecutive_group(size)


def group_index(group: ProcessGroup) -> int:
    """The group's place among those of its size, whether their ranks are consecutive or evenly spaced."""
    ranks = global_ranks(group)
    spacing = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    return ranks[0] // (spacing * len(ranks)) * spacing + ranks[0] % spacing
