"""How good a reconstruction is: PSNR, SSIM, flicker, perceptual and Fréchet distances."""

from sgm.metrics.comparison import Comparison
from sgm.metrics.comparison_job import ComparisonJob
from sgm.metrics.evaluation import EvaluationJob, evaluate_reconstructions, evaluate_videos
from sgm.metrics.frechet import FrameFeatures, I3DFeatures, frechet_distance
from sgm.metrics.latent_measures import LatentMeasures
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter, flicker, mean_scores, psnr, ssim
from sgm.metrics.round_trip import ReconstructJob, reconstruct_videos
from sgm.metrics.scores import Evaluation

__all__ = [
    "ClipMeter",
    "Comparison",
    "ComparisonJob",
    "Evaluation",
    "EvaluationJob",
    "FrameFeatures",
    "I3DFeatures",
    "ImageDistance",
    "LatentMeasures",
    "LatentMeter",
    "ReconstructJob",
    "evaluate_reconstructions",
    "evaluate_videos",
    "flicker",
    "frechet_distance",
    "mean_scores",
    "psnr",
    "reconstruct_videos",
    "ssim",
]
