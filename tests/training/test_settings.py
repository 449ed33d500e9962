import math

import pytest

from sgm.training.settings import DeepSpeedSettings


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "replicas", "expected"),
    [
        (None, None, 1, 3, (1, 1)),
        (None, 2, 3, 2, (2, 3)),
        (8, None, 1, 2, (4, 1)),
        (8, None, 2, 2, (2, 2)),
        (8, None, 16, 2, (1, 4)),
        (8, 1, 1, 2, (1, 4)),
        (12, 4, 1, 2, (3, 2)),
        (8, 4, 1, 8, (1, 1)),
        (4, None, 1, 3, (2, 1)),
    ],
)
def test_a_batch_is_shared_among_the_replicas(total, micro, accumulation, replicas, expected):
    shape = DeepSpeedSettings(total, micro, accumulation).batch_shape(replicas)
    assert (shape.micro, shape.accumulation, shape.replicas) == (*expected, replicas)
    assert shape.total == (total or math.prod(expected) * replicas)
