"""Tensor parallelism. The rest of the engine sees only a `Shard`."""
