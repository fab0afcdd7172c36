"""The workers of a `RaySampler`: the pool that the caller sees, and the actors that hold them."""
