"""`accelerate` gives diffusers' result at lengths and sizes that are not whole latents, under every plan."""

import pytest
import torch

from sgm.errors import UserError
from tests.helpers.accelerated import check_case, decoded, encoded, noise
from tests.helpers.marks import full
from tests.helpers.memory import Watch
from tests.helpers.ranks import launch
from tests.helpers.reference import (
    MORE_TINY,
    TINY,
    WITH_ALPHA,
    relative_error,
    tiny_diffusers_model,
)
from vae_modules import Plan, accelerate


@pytest.mark.parametrize("ratio", [4, *full(1, 2, 8)])
@torch.no_grad()
def test_cogvideox_at_any_length(ratio):
    reference = tiny_diffusers_model("cogvideox", temporal_compression_ratio=ratio)
    vae = accelerate(reference)
    for frames in (2, 7, 16, 19, 21, 30):
        x = noise(1, 3, frames, 8, 16)
        assert relative_error(encoded(vae, x), encoded(reference, x)) < 1e-4
    for latents in (2, 6):
        z = noise(1, 4, latents, 1, 2)
        assert relative_error(decoded(vae, z), decoded(reference, z)) < 1e-4


QUICK = ("image", "wan21", "wan22", "ltx090", *WITH_ALPHA)


@pytest.mark.parametrize("family", [*QUICK, *full(*(name for name in TINY | MORE_TINY if name not in QUICK))])
@torch.no_grad()
def test_a_size_gives_diffusers_result_or_is_refused_as_it_is_there(family):
    reference = tiny_diffusers_model(family)
    vae = accelerate(reference)
    for size in ((1, 36, 52), (2, 18, 22), (1, 17, 23), (6, 16, 16), (1, 6, 16)):
        x = noise(1, 4 if family in WITH_ALPHA else 3, *size)
        try:
            expected = encoded(reference, x)
        except (RuntimeError, ValueError):
            with pytest.raises(UserError, match=r"Crop or pad|is for stills"):
                encoded(vae, x)
        else:
            assert relative_error(encoded(vae, x), expected) < 1e-4


CASES = [
    ("cogvideox", encoded, (3, 23, 13, 22)),
    ("cogvideox", decoded, (4, 6, 2, 1)),
    ("cogvideox", encoded, (3, 24, 20, 9)),
    ("wan21", encoded, (3, 10, 21, 14)),
    ("image", encoded, (3, 1, 23, 14)),
    ("ltx090", encoded, (3, 10, 18, 10)),
    ("qwen21", encoded, (4, 3, 32, 48)),
    ("qwen21", decoded, (4, 1, 3, 2)),
]


@pytest.mark.parametrize("case", [*CASES[:2], *full(*CASES[2:])])
def test_in_chunks_with_gradients(case):
    check_case(*case, [Plan(chunk_frames=8)])


def check_on_ranks():
    for case in CASES:
        check_case(*case, [Plan(time=3), Plan(time=3, chunk_frames=8), Plan(height=3), Plan(width=3)])


@pytest.mark.full
def test_on_ranks_with_gradients():
    launch(check_on_ranks, 3)


@pytest.mark.full
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("family", "run", "shape"),
    [
        ("cogvideox", encoded, (3, 47, 61, 70)),
        ("cogvideox", decoded, (4, 8, 6, 6)),
        ("hunyuan1", encoded, (3, 16, 61, 70)),
        ("hunyuan1", decoded, (4, 4, 8, 8)),
    ],
)
def test_the_least_budget_holds(family, run, shape, gradients, tmp_path):
    reference, x = tiny_diffusers_model(family), noise(1, *shape).requires_grad_(gradients)

    def result(vae):
        y = run(vae, x)
        return torch.autograd.grad(y.square().sum(), x)[0] if gradients else y

    with torch.set_grad_enabled(gradients):
        with pytest.raises(UserError) as refusal:
            result(accelerate(reference, Plan(memory=1, offload=tmp_path)))
        vae = accelerate(reference, Plan(memory=refusal.value.least, offload=tmp_path))
        with Watch() as watch:
            ours = result(vae)
        assert watch.peak <= refusal.value.least
        assert relative_error(ours, result(reference)) < 1e-4


@pytest.mark.parametrize(("run", "shape"), [(encoded, (3, 16, 13, 30)), (decoded, (4, 2, 1, 3))])
@torch.no_grad()
def test_tiles_have_diffusers_frames_and_size(run, shape):
    reference, x = tiny_diffusers_model("cogvideox"), noise(1, *shape)
    expected = run(reference, x)
    assert relative_error(run(accelerate(reference, Plan(tiles=32)), x), expected) < 1e-4  # one tile
    assert run(accelerate(reference, Plan(tiles=16)), x).shape == expected.shape


def test_a_missing_timestep_is_refused_as_it_is_in_diffusers():
    with pytest.raises(UserError, match="takes a timestep"):
        decoded(accelerate(tiny_diffusers_model("ltx095")), noise(1, 4, 1, 2, 2))
