"""The router benchmark. Run it with `python -m scripts.benchmarks.router`."""
