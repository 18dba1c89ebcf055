"""What both worker roles share: the runtime, router connections and weight updates."""
