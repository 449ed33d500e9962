"""The recipe as a plain PyTorch loop in one process: the reference for every plan and ZeRO stage."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from sgm.training.repeatability import derive_seed


def logits(discriminator, video):
    if isinstance(discriminator, torch.nn.Conv3d):
        return discriminator(video)
    for index, block in enumerate(discriminator.blocks):
        stride = [(1, 2, 2), (2, 2, 2), (1, 1, 1)][index]
        video = causal_conv(video, block.conv, stride)
        if index > 0:
            frames = video.transpose(1, 2).flatten(0, 1)
            frames = F.group_norm(frames, 2, block.norm.weight, block.norm.bias, eps=1e-6)
            video = frames.unflatten(0, (len(video), -1)).transpose(1, 2)
        video = F.leaky_relu(video, 0.2)
    return causal_conv(video, discriminator.conv_out, 1)


def causal_conv(x, conv, stride):
    x = torch.cat([x[:, :, :1], x[:, :, :1], x], dim=2)
    return F.conv3d(x, conv.weight, conv.bias, stride, padding=(0, 1, 1))


def train_plainly(vae, loss, steps, *, lr, max_norm, ema_decay, grouped=False):
    """Train on `steps`, a list of (clips, sample indices), with SGD. Return the averaged weights.

    `grouped` spells out the `GROUPS` and the discriminator's own optimizer of test_ranks.py.
    """
    gan, discriminator = loss.adversarial, loss.adversarial.discriminator
    averaged = {name: parameter.detach().double() for name, parameter in vae.named_parameters()}
    parameters = {
        vae: [*vae.parameters(), *loss.pixel.parameters(), *loss.terms.parameters()],
        discriminator: [*discriminator.parameters()],
    }
    optimizers = {network: torch.optim.SGD(own, lr) for network, own in parameters.items()}
    if grouped:
        first = {*vae.encoder.conv_in.parameters()}
        parameters[vae] = [p for p in parameters[vae] if p not in first]
        fast, decayed = {*loss.terms.parameters(), vae.last_layer}, {*vae.decoder.parameters()}
        groups = [
            {"params": [p], "lr": 0.2 if p in fast else lr, "weight_decay": 0.1 * (p in decayed)}
            for p in parameters[vae]
        ]
        optimizers = {
            vae: torch.optim.SGD(groups),
            discriminator: torch.optim.SGD(parameters[discriminator], 0.01, momentum=0.5),
        }
    mean_real = mean_fake = 0.0
    for step, (clips, samples) in enumerate(steps):
        latent, fakes, log = vae(clips, seeds=[derive_seed(0, sample) for sample in samples])
        fidelity = loss.pixel(fakes, clips)
        if loss.perceptual:
            frames = (video.transpose(1, 2).flatten(0, 1) for video in (clips, fakes))
            fidelity = fidelity + loss.perceptual.weight * loss.perceptual.distance(*frames).mean()
        precision = SimpleNamespace(autocast=nullcontext)
        context = SimpleNamespace(model=vae, latent=latent, step=step, precision=precision)
        for each in loss.terms.values():
            fidelity = fidelity + each.weight * each.term(clips, fakes, context)
        losses = {vae: fidelity + loss.kl_weight * log["kl_loss"] / clips[0].numel()}

        if step >= gan.start_step:
            fooling, weight = -logits(discriminator, fakes).mean(), gan.weight
            if gan.adaptive:
                pulls = [
                    torch.autograd.grad(x, vae.last_layer, retain_graph=True)[0] for x in (fidelity, fooling)
                ]
                weight *= pulls[0].norm() / (pulls[1].norm() + 1e-4)
            losses[vae] = losses[vae] + weight * fooling
            real, fake = logits(discriminator, clips), logits(discriminator, fakes.detach())
            hinge = (1 - real).clamp(min=0).mean() + (1 + fake).clamp(min=0).mean()
            lecam = ((real - mean_fake).clamp(min=0) ** 2 + (mean_real - fake).clamp(min=0) ** 2).mean()
            losses[discriminator] = hinge / 2 + gan.lecam_weight * lecam
            mean_real = gan.lecam_decay * mean_real + (1 - gan.lecam_decay) * real.mean().item()
            mean_fake = gan.lecam_decay * mean_fake + (1 - gan.lecam_decay) * fake.mean().item()

        for network, value in losses.items():
            optimizers[network].zero_grad()
            value.backward(inputs=parameters[network])
            torch.nn.utils.clip_grad_norm_(parameters[network], max_norm or float("inf"))
        for network in losses:
            optimizers[network].step()
        decay = min(ema_decay, (1 + step) / (10 + step))
        for name, parameter in vae.named_parameters():
            averaged[name] = decay * averaged[name] + (1 - decay) * parameter.detach().double()
    return averaged
