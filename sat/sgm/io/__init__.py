"""Files: outputs that appear whole or not at all, and tensor files that are read safely."""
