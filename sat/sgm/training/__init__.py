"""Training: the settings, losses, optimizers, checkpoints and the loop. Start reading at `trainer`.

Nothing is imported here, so that sampling can read a run without importing DeepSpeed or SAT.
"""
