"""Tensor parallelism: collectives, and the commands that the driver rank broadcasts."""
