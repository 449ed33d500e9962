"""How good a reconstruction is: PSNR, SSIM, flicker and perceptual distances."""

from sgm.metrics.evaluation import Evaluation, evaluate_videos
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter, flicker, mean_scores, psnr, ssim
from sgm.metrics.round_trip import reconstruct_videos

__all__ = [
    "ClipMeter",
    "Evaluation",
    "ImageDistance",
    "LatentMeter",
    "evaluate_videos",
    "flicker",
    "mean_scores",
    "psnr",
    "reconstruct_videos",
    "ssim",
]
