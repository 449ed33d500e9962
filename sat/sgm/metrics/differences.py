"""What one model gains on another, clip by clip."""

from dataclasses import dataclass

from sgm.metrics.reconstruction import MAX_PSNR, mean_scores
from sgm.metrics.scores import Evaluation, mean_intervals


@dataclass(frozen=True)
class PairedDifference:
    """A model's scores minus a baseline's on the same clips.

    Clips differ far more than models do. Subtracting first cancels that, so these intervals are much
    narrower than those of either model's own means.

    Attributes:
        count: The clips that both scored.
        mean: Each metric's mean difference.
        intervals: Half the width of its 95% confidence interval, by the paired t-test. It needs two clips.
        exact: The clips that only one of the two reproduces exactly. Their difference in PSNR is infinite,
            and counts as that from `MAX_PSNR`.
    """

    count: int
    mean: dict[str, float]
    intervals: dict[str, float]
    exact: int


def paired_difference(model: Evaluation, baseline: Evaluation) -> PairedDifference:
    """Return `model` minus `baseline`, over the clips and the metrics that both have."""
    pairs = [
        (clip.scores, baseline.done[file].scores)
        for file, clip in model.done.items()
        if file in baseline.done
    ]
    differences = [
        {name: ours[name] - theirs[name] for name in ours if name in theirs} for ours, theirs in pairs
    ]
    exact = sum((ours["psnr"] >= MAX_PSNR) != (theirs["psnr"] >= MAX_PSNR) for ours, theirs in pairs)
    return PairedDifference(len(pairs), mean_scores(differences), mean_intervals(differences), exact)
