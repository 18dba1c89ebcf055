"""The step loop, and the model execution, sampling and device memory beneath it."""
