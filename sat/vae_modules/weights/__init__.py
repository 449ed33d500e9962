"""Load and export weights: the file formats, and one adapter for each model family."""
