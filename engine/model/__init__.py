"""A checkpoint's shape, its weights and the forward pass."""
