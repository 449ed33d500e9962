"""Find, read and write videos, animations and still images."""
