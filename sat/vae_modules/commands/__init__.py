"""The training and sampling commands. They parse, call the library and print."""

from vae_modules import __version__

VERSION = f"halo-vae {__version__}"
