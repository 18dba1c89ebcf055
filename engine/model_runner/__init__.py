"""Executes scheduler outputs on the device, eagerly or from CUDA graphs."""
