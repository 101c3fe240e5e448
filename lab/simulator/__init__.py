"""The server's own rules, quotas, admission and scheduler, driven in virtual time."""

from kvgate.lab.simulator.backend import VirtualBackend
from kvgate.lab.simulator.clock import VirtualClock
from kvgate.lab.simulator.hardware import Hardware
from kvgate.lab.simulator.replay import Replay, Result
from kvgate.lab.simulator.simulation import Simulation
from kvgate.lab.simulator.visit import Visit

__all__ = ["Hardware", "Replay", "Result", "Simulation", "VirtualBackend", "VirtualClock", "Visit"]
