"""A decoder's tensors: read from a checkpoint or drawn at random, and quantized and cached if asked."""
