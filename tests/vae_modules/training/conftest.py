import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.training import (
    train,
)


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """The quick run, on the clips that it draws for itself."""
    run = tmp_path_factory.mktemp("quick")
    steps = "args.train_iters=40", "args.log_interval=10", "args.eval_interval=20"
    train(run, *steps, "args.num_workers=1", 'data.params.num_frames="5"')  # a quoted number is a number
    return run, EventAccumulator(str(run / "tensorboard")).Reload()
