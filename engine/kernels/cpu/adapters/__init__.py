"""LoRA on a CPU: inputs shrink to a few ranks in a phase of their own, and expand inside the base product."""
