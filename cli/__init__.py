"""The kvbaton command."""
