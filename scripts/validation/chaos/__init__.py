"""The chaos test. Run it with `python -m scripts.validation.chaos`."""
