"""SeedVR2 in plain PyTorch, from a state dict in its publisher's names."""

import itertools

import torch
import torch.nn.functional as F


class PlainSeedVR:
    def __init__(self, weights, groups):
        self.weights = weights
        self.groups = groups

    def encode(self, x):
        x = self.conv("encoder.conv_in", x)
        for level in self.numbered("encoder.down_blocks"):
            x = self.blocks(level, x)
            for step in self.numbered(f"{level}.downsamplers"):
                time = 1 + self.weights[f"{step}.conv.weight"].shape[2] // 3
                x = self.conv(f"{step}.conv", F.pad(x, (0, 1, 0, 1)), stride=(time, 2, 2))
        return self.head("encoder", self.middle("encoder.mid_block", x))

    def decode(self, z):
        x = self.middle("decoder.mid_block", self.conv("decoder.conv_in", z))
        for level in self.numbered("decoder.up_blocks"):
            x = self.blocks(level, x)
            for step in self.numbered(f"{level}.upsamplers"):
                x = self.conv(f"{step}.conv", self.upscale(f"{step}.upscale_conv", x))
        return self.head("decoder", x)

    def numbered(self, prefix):
        names = (f"{prefix}.{number}" for number in itertools.count())
        return itertools.takewhile(lambda name: any(key.startswith(name) for key in self.weights), names)

    def pair(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def conv(self, name, x, stride=1):
        weight, bias = self.pair(name)
        x = torch.cat([x[:, :, :1]] * (weight.shape[2] - 1) + [x], dim=2)
        margin = weight.shape[3] // 2 if stride == 1 else 0
        return F.conv3d(x, weight, bias, stride, (0, margin, margin))

    def norm(self, name, x):
        frames = [F.group_norm(frame, self.groups, *self.pair(name), eps=1e-6) for frame in x.unbind(2)]
        return torch.stack(frames, dim=2)

    def head(self, half, x):
        return self.conv(f"{half}.conv_out", F.silu(self.norm(f"{half}.conv_norm_out", x)))

    def block(self, name, x):
        y = x
        for number in (1, 2):
            y = self.conv(f"{name}.conv{number}", F.silu(self.norm(f"{name}.norm{number}", y)))
        return y + (x if x.shape == y.shape else self.conv(f"{name}.conv_shortcut", x))

    def blocks(self, level, x):
        for name in self.numbered(f"{level}.resnets"):
            x = self.block(name, x)
        return x

    def middle(self, name, x):
        x, attention = self.block(f"{name}.resnets.0", x), f"{name}.attentions.0"
        tokens = self.norm(f"{attention}.group_norm", x).flatten(3).movedim(1, -1)  # [B, T, pixels, C]
        query, key, value = (F.linear(tokens, *self.pair(f"{attention}.to_{each}")) for each in "qkv")
        attended = (query @ key.mT / x.shape[1] ** 0.5).softmax(-1) @ value
        added = F.linear(attended, *self.pair(f"{attention}.to_out.0")).movedim(-1, 1).reshape(x.shape)
        return self.block(f"{name}.resnets.1", x + added)

    def upscale(self, name, x):
        batch, channels, frames, height, width = x.shape
        parts = self.conv(name, x).split(channels, dim=1)
        time = len(parts) // 4
        y = x.new_empty(batch, channels, time * frames, 2 * height, 2 * width)
        places = itertools.product(range(2), range(2), range(time))
        for part, (row, column, frame) in zip(parts, places, strict=True):
            y[:, :, frame::time, row::2, column::2] = part
        return torch.cat([y[:, :, :1], y[:, :, time:]], dim=2)
