"""Plain references for the measures of a latent."""

import itertools

import torch


def plain_local_correlation(latent, is_video):
    """Of one clip `[C, t, h, w]`, window by window."""
    z = (latent - latent.mean((1, 2, 3), keepdim=True)) / latent.std((1, 2, 3), keepdim=True)
    _, frames, height, width = z.shape

    def mean_over(spans):
        values = []
        for span, y, x in itertools.product(spans, range(0, height - 1, 2), range(0, width - 1, 2)):
            matrix = z[:, span, y : y + 2, x : x + 2].flatten(1).T.corrcoef()
            values.append(matrix[~torch.eye(len(matrix), dtype=torch.bool)].mean())
        return torch.stack(values).mean()

    if not is_video or frames == 1:
        return mean_over([[t] for t in range(frames)])
    return (mean_over([[0]]) + mean_over([[t, t + 1] for t in range(1, frames - 1, 2)])) / 2
