"""Training: the losses, the optimizers and the loop. Start reading at `trainer`.

Nothing is imported here, so that a config can name a loss without importing DeepSpeed or SAT.
"""
