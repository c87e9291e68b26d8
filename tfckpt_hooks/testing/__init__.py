"""A Cloud Storage emulator with fault plans, for testing a training set-up without a bucket."""

from tfckpt_hooks.testing._emulator import Emulator
from tfckpt_hooks.testing._faults import Fault, FaultPlan
from tfckpt_hooks.testing._request import Request

__all__ = ["Emulator", "Fault", "FaultPlan", "Request"]
