"""A decoder for CPUs, compiled for the host's vector unit when it first runs."""

from kvgate.engine.kernels.cpu.decoder import CpuDecoder

__all__ = ["CpuDecoder"]
