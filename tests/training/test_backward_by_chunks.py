"""Training whose backward pass goes by chunks."""

import torch

from tests.helpers.models import BY_CHUNKS, SPILL_ALL, scheduled
from tests.helpers.training import ADVERSARIAL, GAN, everything_saved, train


def test_a_gan_with_its_adaptive_weight_trains_as_it_does_from_the_whole_graph(tmp_path, data):
    settings = [data, *GAN, f"{ADVERSARIAL}.adaptive=true", "args.train_iters=2", "data.params.num_frames=17"]
    settings += ["deepspeed.optimizer.params.eps=1e-3", "args.checkpoint_activations=true"]
    train(tmp_path / "whole", *settings)
    with scheduled(**BY_CHUNKS, **SPILL_ALL):
        train(tmp_path / "chunks", *settings, "plan.chunk_frames=8", f"plan.offload={tmp_path / 'spill'}")
    assert (tmp_path / "spill").is_dir()
    torch.testing.assert_close(everything_saved(tmp_path / "chunks"), everything_saved(tmp_path / "whole"))
