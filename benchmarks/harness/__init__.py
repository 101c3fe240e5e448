"""What the benchmarks share or stand on. Each script beside this folder is one benchmark."""
