"""The control plane: worker registration, secondary routers, scaling, weight updates and sleep."""
