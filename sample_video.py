"""Reconstruct, encode, decode, generate, evaluate or export. See `python sample_video.py --help`."""

from vae_modules.commands.sample import main

if __name__ == "__main__":
    main()
