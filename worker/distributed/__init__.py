"""The rank processes of a tensor-parallel worker, and KV transfer across all of them."""
