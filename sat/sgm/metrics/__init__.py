"""How good a reconstruction is: PSNR, SSIM, flicker and perceptual distances."""

from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter, flicker, mean_scores, psnr, ssim

__all__ = ["ClipMeter", "ImageDistance", "LatentMeter", "flicker", "mean_scores", "psnr", "ssim"]
