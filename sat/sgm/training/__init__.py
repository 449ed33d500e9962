"""Training. Nothing is imported here, so that sampling can read a run without importing DeepSpeed or SAT."""
