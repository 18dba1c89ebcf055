"""One rank's device resources: weights, KV cache, streams, graphs and input buffers."""
