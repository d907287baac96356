"""Time the GPU executor on random models of published shapes, beside transformers and a bare read of the weights."""
