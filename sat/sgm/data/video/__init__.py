"""Reading and writing videos, animations and stills."""
