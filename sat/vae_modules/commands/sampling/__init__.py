"""The tasks of `sample_video.py`, one a file, and what they share."""
