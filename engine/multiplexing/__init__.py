"""Prefill/decode multiplexing: two engines on disjoint SM partitions of one GPU."""
