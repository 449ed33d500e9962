"""One job over many files and ranks, and the tasks that encode, decode and generate."""
