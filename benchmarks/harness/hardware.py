"""A large simulated replica, for benchmarks that time admission itself."""

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import Capacity
from kvgate.lab.simulator import Hardware

# Llama-2-70B on eight H100s: the cost model fitted to the step times published with Splitwise (Patel et al., 2024).
HARDWARE = Hardware(
    StepCosts(0.029, 5.7e-5, 9.4e-9, 1.4e-4, 3.3e-7, error=0.05),
    Capacity(80_000, 32_768, 32_000, 8192, 256, 327_680, "simulated", "simulated"),
)
