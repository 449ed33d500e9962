"""How good a reconstruction is: PSNR, SSIM, flicker and perceptual distances."""

from sgm.metrics.evaluation import Evaluation, evaluate_videos, reconstruct_videos
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter, flicker, mean_scores, psnr, ssim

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
