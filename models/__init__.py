"""Model architectures, their layers, and checkpoint loading."""
