"""The parts of `load_sweep.py`."""
