"""An accelerated VAE against diffusers', with gradients."""

import torch
import torch.distributed as dist

from tests.helpers.reference import (
    diffusers_in_float64,
    relative_error,
    takes_four_axes,
    tiny_diffusers_model,
)
from vae_modules import accelerate


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def encoded(vae, x):
    return vae.encode(x[:, :, 0] if takes_four_axes(vae) else x).latent_dist.parameters


def decoded(vae, z):
    return vae.decode(z).sample


def result_and_gradients(vae, run, shape):
    x = noise(1, *shape).double().requires_grad_()
    y = run(vae, x)
    weights = list((vae.encoder if run is encoded else vae.decoder).parameters())
    loss = (y * noise(*y.shape)).sum()
    for_x, *for_weights = torch.autograd.grad(loss, [x, *weights], materialize_grads=True)
    with torch.no_grad():
        return run(vae, x), y, for_x, torch.cat([each.flatten() for each in for_weights])


def check_case(family, run, shape, plans):
    reference = diffusers_in_float64(family)
    expected = result_and_gradients(reference, run, shape)
    for plan in plans:
        ours = result_and_gradients(accelerate(tiny_diffusers_model(family).double(), plan), run, shape)
        if dist.is_initialized():
            dist.all_reduce(ours[-1])
        assert max(map(relative_error, ours, expected)) < 1e-9, (family, shape, plan)
