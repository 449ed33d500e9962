"""The arithmetic behind the layers. Nothing here knows about ranks or chunks."""
