"""Settings, one module per component."""
