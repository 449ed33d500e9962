"""Speed and memory beside diffusers: `python -m benchmarks --help`."""
