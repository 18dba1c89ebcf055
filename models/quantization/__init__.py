"""Weight formats: how a layer's weights are stored, loaded and multiplied."""
