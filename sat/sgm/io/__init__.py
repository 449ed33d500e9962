"""Input and output: checked inputs, atomic outputs, tensor files, and copies to and from a GPU."""
