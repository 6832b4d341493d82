"""Tools for testing an algorithm, yours included."""

from fedloom.testing.simulation import Simulation, toy_data, toy_model

__all__ = ["Simulation", "toy_data", "toy_model"]
