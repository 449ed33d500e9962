"""Training on real ranks: one launch of two, and in the full tests one of four."""

import functools
import os
import shutil
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from sgm.errors import UserError
from sgm.parallel import Plan
from sgm.runs.args import ParamGroup, TrainArgs
from sgm.training.settings import DeepSpeedSettings, Zero
from tests.helpers.ranks import launch
from tests.helpers.reference import relative_error
from tests.helpers.training import ADVERSARIAL, GAN, LOSS, assert_identical, everything_saved, train
from vae_modules.regularizers import FSQRegularizer

BATCH, STEPS, LR, EMA_DECAY = 4, 3, 0.05, 0.15
GROUPS = [
    ParamGroup(["encoder.conv_in.*"], frozen=True),
    ParamGroup(["decoder.*"], weight_decay=0.1),
    ParamGroup(["loss.terms.*", "decoder.conv_out.*.weight"], lr=0.2),
]
TERMS = {
    "latent": {"weight": 0.1, "target": "tests.helpers.training.LatentTerm"},
    "scale": {"weight": 0.3, "target": "sgm.training.terms.ScaleEquivarianceLoss"},
}


@dataclass(frozen=True)
class Case:
    plan: Plan | None  # None adopts SAT's model-parallel group
    zero: int = 0
    accumulation: int = 1
    max_norm: float = 0.0
    perceptual: bool = False
    checkpointing: bool = False
    loss_scale: float = 1.0  # float16's, which must cancel out
    grouped: bool = False  # `GROUPS`, and an optimizer of the discriminator's own
    plain_discriminator: bool = False


CASES_ON_TWO = {
    "2 shards, ZeRO 2": Case(Plan(time=2), zero=2, checkpointing=True, perceptual=True),
    "2 replicas, accumulation and clipping": Case(Plan(), accumulation=2, max_norm=0.05, loss_scale=8),
    "2 shards, groups and terms, ZeRO 2": Case(Plan(height=2), zero=2, max_norm=0.05, grouped=True),
    "2 replicas, groups and a plain discriminator": Case(Plan(), grouped=True, plain_discriminator=True),
}
CASES_ON_FOUR = {
    "2 replicas x 2 shards, ZeRO 0": Case(Plan(time=2), perceptual=True),
    "2 replicas x 2 shards, ZeRO 1": Case(Plan(time=2), zero=1),
    "2 replicas x 2 shards, ZeRO 2": Case(Plan(time=2), zero=2, checkpointing=True),
    "4 replicas": Case(Plan(), zero=1, loss_scale=1024),
    "height x width": Case(Plan(height=2, width=2), zero=2, perceptual=True),
    "chunks and micro-batches": Case(Plan(height=2, chunk_frames=4, micro_batch=1), checkpointing=True),
    "accumulation and clipping, ZeRO 0": Case(Plan(time=2), accumulation=2, max_norm=0.05, loss_scale=8),
    "accumulation and clipping, ZeRO 1": Case(Plan(time=2), zero=1, accumulation=2, max_norm=0.05),
    "accumulation and clipping, ZeRO 2": Case(Plan(time=2), zero=2, accumulation=2, max_norm=0.05),
    "groups and terms, ZeRO 1": Case(Plan(time=2), zero=1, grouped=True),
    "SAT's group": Case(None),
}


def build(case, plan, resnet_folder):
    from sgm.training.losses import AutoencoderLoss
    from vae_modules.autoencoder import VideoAutoencoder

    torch.manual_seed(0)
    params = {"ch": 4, "ch_mult": [1, 2], "num_res_blocks": 1, "z_channels": 2, "norm_groups": 2}
    params |= {"temporal_compress_times": 2, "norm_window": 4}
    encoder, decoder = (
        {"target": f"vae_modules.cp_enc_dec.ContextParallel{half}3D", "params": params}
        for half in ("Encoder", "Decoder")
    )
    perceptual = {"weight": 0.1, "backbone": "resnet18", "weights": str(resnet_folder), "frames_at_once": 12}
    adversarial = {
        "start_step": 1,
        "lecam_weight": 0.5,
        "lecam_decay": 0.5,
        "adaptive": case.accumulation == 1,  # it is measured on each pass, so accumulation changes it
        "discriminator_config": {
            "target": "sgm.training.discriminator.PatchDiscriminator",
            "params": {"ch": 2, "depth": 2, "norm_groups": 2},
        },
    }
    if case.plain_discriminator:
        adversarial["discriminator_config"] = {"target": "tests.helpers.training.PlainDiscriminator"}
    if case.grouped:
        adversarial["optimizer_config"] = {
            "target": "torch.optim.SGD",
            "params": {"lr": 0.01, "momentum": 0.5},
        }
    regularizer = {"target": "tests.helpers.training.LearnedRegularizer"}
    return VideoAutoencoder(encoder, decoder, regularizer, plan=plan), AutoencoderLoss(
        {"target": "tests.helpers.training.LearnedLoss"},
        0.01,
        {"target": "sgm.training.losses.PerceptualLoss", "params": perceptual} if case.perceptual else None,
        {"target": "sgm.training.adversarial.AdversarialLoss", "params": adversarial},
        terms=TERMS if case.grouped else None,
    )


def step_data(step):
    frames = 1 if step == 2 else 9  # a step of images leaves some ranks without a frame
    clips = torch.rand(BATCH, 3, frames, 16, 20, generator=torch.Generator().manual_seed(step)) * 2 - 1
    return clips, list(range(step * BATCH, (step + 1) * BATCH))


def start(case, resnet_folder, optimizer="torch.optim.SGD", timeout=600):
    """A state, and a function that takes a step with it."""
    from sgm.training.state import TrainState

    vae, loss = build(case, case.plan, resnet_folder)
    settings = DeepSpeedSettings(
        train_batch_size=BATCH,
        gradient_accumulation_steps=case.accumulation,
        gradient_clipping=case.max_norm,
        zero_optimization=Zero(case.zero, reduce_bucket_size=10_000),
        optimizer={"target": optimizer, "params": {"lr": LR}},
    )
    args = TrainArgs(
        timeout=timeout,
        param_groups=GROUPS if case.grouped else [],
        warmup=0,
        lr_decay_style="constant",
        ema_decay=EMA_DECAY,
        checkpoint_activations=case.checkpointing,
    )
    shape = settings.batch_shape(vae.grid.replicas)
    state = TrainState(vae, loss, args, settings, shape)
    state.precision.loss_scale.value = case.loss_scale

    def take_step(step, spoil=lambda clips: clips):
        clips, samples = step_data(step)
        starts = range(vae.grid.replica * shape.micro, BATCH, shape.micro * shape.replicas)
        return state.step(
            ((spoil(clips[i : i + shape.micro]), samples[i : i + shape.micro]) for i in starts), step
        )

    return state, take_step


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def weights(vae, loss):
    return {
        "model": flat(vae.parameters()),
        "regularizer": flat(vae.regularizer.parameters()),
        "loss": flat([*loss.pixel.parameters(), *loss.terms.parameters()]),
        "discriminator": flat(loss.adversarial.discriminator.parameters()),
    }


def run_case(case, resnet_folder):
    if case.plan is None:
        from sat import mpu
        from sgm.util import set_context_parallel_group

        mpu.initialize_model_parallel(2)
        set_context_parallel_group(2, mpu.get_model_parallel_group())
    state, take_step = start(case, resnet_folder)
    for step in range(STEPS):
        take_step(step)
    with state.evaluating():
        averaged = flat(state.model.parameters())
    return {**weights(state.model, state.loss), "averaged": averaged, "shards": state.model.grid.size}


def run_bad_steps(zero, resnet_folder):
    """The state after a bad clip, a bad gradient and a bad discriminator gradient, each on the last rank."""
    case, is_last = Case(Plan(time=2), zero), dist.get_rank() == dist.get_world_size() - 1
    unbroken, take_step = start(case, resnet_folder, "torch.optim.AdamW")
    take_step(1)
    take_step(2)

    state, take_step = start(case, resnet_folder, "torch.optim.AdamW")
    applied = [take_step(1, lambda clips: clips * float("nan") if is_last else clips)[1], take_step(1)[1]]
    for parameter in (state.model.last_layer, state.loss.adversarial.discriminator.conv_out.bias):
        with parameter.register_hook(lambda gradient: gradient + float("inf") if is_last else gradient):
            applied.append(take_step(2)[1])
    applied.append(take_step(2)[1])
    return applied, state.snapshot()[1:], unbroken.snapshot()[1:]


RESUMED = [
    *GAN,
    "args.lr_decay_iters=5",
    "data.params.image_share=0.3",
    f"{LOSS}.pixel_config.target=tests.helpers.training.LearnedLoss",
    "deepspeed.optimizer.params.eps=1e-3",
]
RESUMED += ["deepspeed.train_batch_size=null", "deepspeed.train_micro_batch_size_per_gpu=2"]
RESUMED += ["deepspeed.zero_optimization.reduce_bucket_size=100000", f"{ADVERSARIAL}.adaptive=false"]
RESUMED += ["args.param_groups=[{match: '*.bias', weight_decay: 0.1}, {match: '*.log_variance', lr: 0.1}]"]


# Of two replicas one is short of a clip, and of four one has none.
UNEVEN = [*GAN, "args.train_iters=2", "deepspeed.train_batch_size=3"]
UNEVEN += ["deepspeed.optimizer={target: torch.optim.SGD, params: {lr: 0.05}}"]


def run_commands(folder, data):
    def run(name, steps, *overrides):
        train(folder / name, data, *RESUMED, f"args.train_iters={steps}", *overrides)
        dist.barrier()

    first_plan = "plan.time=2", "deepspeed.zero_optimization.stage=2"
    run("unbroken", 5, *first_plan)
    run("same", 3, *first_plan)
    if dist.get_rank() == 0:
        for name in ("other_plan", "one_rank"):
            shutil.copytree(folder / "same", folder / name)
    run("same", 5, *first_plan)
    run(
        "other_plan",
        5,
        "plan.height=2",
        f"plan.width={dist.get_world_size() // 2}",
        "deepspeed.zero_optimization.stage=1",
    )


def refusal_of_a_plain_discriminator(folder, data):
    plain = f"{ADVERSARIAL}.discriminator_config.target=tests.helpers.training.PlainDiscriminator"
    with pytest.raises(UserError) as refusal:
        train(folder / "refused", data, GAN[0], plain, "plan.time=2")
    return str(refusal.value)


def share_of_codes():
    """Rank r sees the tokens r and r + 1."""
    from sgm.training.validation import CodeUsage

    fsq = FSQRegularizer([5, 4])
    usage = CodeUsage(fsq)
    for token in (0, 1, 0):
        usage.update(fsq.from_tokens(torch.full((1, 1, 2, 2), dist.get_rank() + token)))
    return [usage.collect()["codes_in_use"] for _ in range(2)]


def wait_for_absent_ranks(resnet_folder):
    """How long rank 0 waits in DeepSpeed's group for ranks that never come. The group is spoiled by it."""
    _, take_step = start(Case(Plan()), resnet_folder, timeout=1)
    began = time.monotonic()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            take_step(0)
    waited = time.monotonic() - began
    dist.barrier()
    return waited


def on_each_rank(cases, stages, folder, data, resnet_folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or DeepSpeed would move the models to a GPU
    run_commands(folder, data)
    train(folder / "uneven", data, *UNEVEN)
    bad_steps = {zero: run_bad_steps(zero, resnet_folder) for zero in stages}
    results = {name: run_case(case, resnet_folder) for name, case in cases.items()}
    results |= {"refusal": refusal_of_a_plain_discriminator(folder, data), "codes": share_of_codes()}
    return results | {"waited": wait_for_absent_ranks(resnet_folder)}, bad_steps


# By the number of ranks: the cases, and the ZeRO stages that take bad steps.
LAUNCHES = {2: (CASES_ON_TWO, [1]), 4: (CASES_ON_FOUR, [0, 1, 2])}


def on(world, *values):
    return pytest.param(world, *values, marks=[pytest.mark.full] * (world > 2))


each_launch = pytest.mark.parametrize("world", [on(world) for world in LAUNCHES])


@pytest.fixture(scope="module")
def launched(tmp_path_factory, data, resnet_folder):
    """For a number of ranks, the folder of their runs and what each returned."""

    @functools.cache
    def run(world):
        folder = tmp_path_factory.mktemp("runs")
        return folder, launch(on_each_rank, world, *LAUNCHES[world], folder, data, resnet_folder, timeout=600)

    return run


@pytest.mark.parametrize(
    ("world", "name"), [on(world, name) for world in LAUNCHES for name in LAUNCHES[world][0]]
)
def test_steps_equal_a_plain_loop_across_the_gans_start(world, name, launched, resnet_folder):
    from tests.helpers.plain_training import train_plainly

    case, (_, ranks) = LAUNCHES[world][0][name], launched(world)
    vae, loss = build(case, Plan(), resnet_folder)
    initial = weights(vae, loss)
    initial["averaged"] = initial["model"]
    steps = [step_data(step) for step in range(STEPS)]
    averaged = train_plainly(
        vae, loss, steps, lr=LR, max_norm=case.max_norm, ema_decay=EMA_DECAY, grouped=case.grouped
    )
    expected = {**weights(vae, loss), "averaged": flat(averaged.values())}

    for cases, _ in ranks:
        assert cases[name]["shards"] == (case.plan.ranks if case.plan else 2)
        for part, start_value in initial.items():
            # Of the change in the weights: the weights themselves would hide most of a wrong gradient.
            assert relative_error(cases[name][part] - start_value, expected[part] - start_value) < 2e-4, part


@pytest.mark.parametrize(
    ("world", "zero"), [on(world, zero) for world in LAUNCHES for zero in LAUNCHES[world][1]]
)
def test_a_step_that_is_not_finite_on_one_rank_leaves_no_trace_on_any(world, zero, launched):
    _, ranks = launched(world)
    for _, bad_steps in ranks:
        assert bad_steps[zero][0] == [False, True, False, False, True]
    _, state, unbroken_state = ranks[0][1][zero]
    assert len(state[2]) > 0
    assert_identical(state, unbroken_state)


@each_launch
def test_the_timeout_reaches_deepspeeds_own_group(world, launched):
    _, ranks = launched(world)
    assert 1 <= ranks[0][0]["waited"] < 60


@each_launch
def test_a_plain_discriminator_is_refused_on_every_rank_of_a_split_clip(world, launched):
    folder, ranks = launched(world)
    assert all("PlainDiscriminator needs whole clips" in cases["refusal"] for cases, _ in ranks)
    assert not (folder / "refused").exists()


@each_launch
def test_the_codes_in_use_are_those_of_all_ranks_since_the_last_count(world, launched):
    assert all(cases["codes"] == [(world + 1) / 20, 0] for cases, _ in launched(world)[1])


@each_launch
def test_a_batch_that_the_replicas_cannot_share_evenly_is_kept(world, launched, data, tmp_path):
    train(tmp_path, data, *UNEVEN)
    torch.testing.assert_close(everything_saved(launched(world)[0] / "uneven"), everything_saved(tmp_path))


@each_launch
def test_a_resumed_run_ends_as_an_unbroken_one(world, launched):
    folder, _ = launched(world)
    assert_identical(everything_saved(folder / "same"), everything_saved(folder / "unbroken"))


@each_launch
def test_a_run_resumes_on_another_plan_and_rank_count_with_the_same_batch(world, launched, data):
    folder, _ = launched(world)
    train(folder / "one_rank", data, *RESUMED, "args.train_iters=5")
    for name in ("other_plan", "one_rank"):
        torch.testing.assert_close(everything_saved(folder / name), everything_saved(folder / "unbroken"))
