"""One module for each model family. `models.registry` maps a `model_type` to its class."""
