"""Tiny models, weights and runs for the training tests."""

import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vae_modules
from sgm.config import load_config
from sgm.data import ClipDataset
from sgm.metrics.perceptual import VGG16, ResNet18
from sgm.runs.folder import list_checkpoints
from tests.helpers.paths import ROOT
from vae_modules.cp_enc_dec import ContextParallelEncoder3D
from vae_modules.regularizers import DiagonalGaussianRegularizer

QUICK = sorted((ROOT / "configs").glob("*.yaml"))

ENCODER = "model.params.encoder_config.params"
LOSS = "model.loss_config.params"
ADVERSARIAL = f"{LOSS}.adversarial_config.params"
DISCRIMINATOR = f"{ADVERSARIAL}.discriminator_config.params"

SMALL_DATA = [
    "data.params.num_frames=5",
    "data.params.size=[16,16]",
    "args.eval_iters=2",
    "args.num_workers=0",
]
TINY = [*SMALL_DATA, f"{ENCODER}.ch=8", f"{ENCODER}.norm_groups=2", f"{ENCODER}.z_channels=4"]
TINY_DISCRIMINATOR = [f"{DISCRIMINATOR}.ch=4", f"{DISCRIMINATOR}.depth=2", f"{DISCRIMINATOR}.norm_groups=2"]
GAN = [
    f"{LOSS}.adversarial_config.target=sgm.training.adversarial.AdversarialLoss",
    f"{ADVERSARIAL}.start_step=1",
    f"{ADVERSARIAL}.lecam_weight=0.5",
    f"{ADVERSARIAL}.lecam_decay=0.5",
    f"{ADVERSARIAL}.discriminator_config.target=sgm.training.discriminator.PatchDiscriminator",
    *TINY_DISCRIMINATOR,
]
# A random loss, images, a discriminator and a falling rate: every kind of state there is to resume.
RESUMABLE = [
    *GAN,
    "args.train_iters=4",
    "args.save_interval=1",
    "args.keep_checkpoints=2",
    "args.eval_interval=0",
    "data.params.image_share=0.3",
    f"{LOSS}.pixel_config.target=tests.helpers.training.noisy_l1",
]


def noisy_l1():
    return lambda a, b: ((a - b).abs() * torch.rand_like(a)).mean()


def train(save, *overrides, files=QUICK, shrink=TINY):
    """`vae_modules.train` on a tiny model and small clips."""
    return vae_modules.train(load_config(files, [*shrink, f"args.save={save}", *overrides]))


def write_random_backbone(folder, backbone):
    """A perceptual weights folder in the published formats, with random values."""
    torch.manual_seed(0)
    network = {"vgg": VGG16, "resnet18": ResNet18}[backbone]()
    for parameter in network.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter)  # the default lets deep features fade into the biases
    folder.mkdir(exist_ok=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    heads = {f"lin{i}.model.1.weight": torch.rand(1, width, 1, 1) for i, width in enumerate(network.widths)}
    torch.save(heads, folder / "vgg.pth")
    return folder


def everything_saved(run):
    """Every tensor of a run's newest checkpoint."""
    checkpoint = list_checkpoints(run)[0]
    averaged = {f"averaged/{name}": tensor for name, tensor in checkpoint.weights(ema=True).items()}
    return checkpoint.weights(ema=False) | averaged | checkpoint.training_state()


def curves(run):
    """Each scalar that TensorBoard shows for a run, by tag and then by step."""
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    return {tag: {event.step: event.value for event in board.Scalars(tag)} for tag in board.Tags()["scalars"]}


def assert_identical(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


class OwnEncoder(ContextParallelEncoder3D):
    """A network that is not one of the package's."""


class LearnedLoss(torch.nn.Module):
    """A squared error with a learned variance and learned channel weights."""

    def __init__(self, channels=3):
        super().__init__()
        self.log_variance = torch.nn.Parameter(torch.zeros(()))
        self.log_weights = torch.nn.Parameter(torch.zeros(channels, 1, 1, 1))

    def forward(self, a, b):
        return (
            (a - b).square() * (self.log_weights - self.log_variance).exp()
        ).mean() + self.log_variance / 3


class LearnedRegularizer(DiagonalGaussianRegularizer):
    def __init__(self):
        super().__init__()
        self.log_gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, moments, seeds=None, start=0):
        z, terms = super().forward(moments, seeds, start)
        return self.log_gain.exp() * z, terms


class LatentTerm(torch.nn.Module):
    """A term with a parameter, which also pulls on the latent."""

    def __init__(self):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.ones(()))

    def forward(self, clips, reconstruction, context):
        return (context.latent - self.centre).square().mean()


class PlainDiscriminator(torch.nn.Conv3d):
    """A module that is no `Network`."""

    def __init__(self):
        super().__init__(3, 1, (1, 3, 3))


def validation_clips(folder):
    dataset = ClipDataset([folder], num_frames=5, size=16)
    return torch.stack(list(dataset.validation_clips(2)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
