"""The loss scale of float16."""

import pytest
import torch

from sgm.training.precision import MixedPrecision
from sgm.training.settings import DeepSpeedSettings, Float16


def test_the_float16_scale_halves_on_overflow_and_doubles_after_a_window():
    settings = DeepSpeedSettings(fp16=Float16(True, initial_scale_power=3, loss_scale_window=2))
    precision, scales = MixedPrecision(settings, torch.device("cuda")), []
    for finite in (True, False, True, True, True):
        precision.update(finite)
        scales.append(precision.loss_scale.value)
    assert scales == [8, 4, 4, 8, 8]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"hysteresis": 2, "min_loss_scale": 3}, [8, 4, 3, 3, 6, 6]), ({"loss_scale": 5}, [5] * 6)],
)
def test_the_float16_scale_takes_deepspeeds_other_options(options, expected):
    settings = DeepSpeedSettings(fp16=Float16(True, initial_scale_power=3, loss_scale_window=2, **options))
    precision = MixedPrecision(settings, torch.device("cuda"))
    steps = (False, False, False, True, True, False)
    assert [precision.update(finite) or precision.loss_scale.value for finite in steps] == expected
