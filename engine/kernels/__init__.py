"""The arithmetic: plain torch as the reference, Triton for GPUs, compiled vector code for CPUs."""
