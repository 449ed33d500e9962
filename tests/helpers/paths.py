"""Where the tests find the project and their files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
VIDEOS = ROOT / "tests" / "videos"
RELEASED = ROOT / "tests" / "released"  # what earlier versions wrote. Never write these again.
CONFIGS = ROOT / "configs"
