"""What to read: folders, lists, manifests and shards."""
