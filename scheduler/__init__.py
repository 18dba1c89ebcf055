"""Continuous batching, the KV block pool and the prefix cache. This package never imports torch."""
