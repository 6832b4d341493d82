"""Tools for testing an algorithm, yours included."""

from fedloom.testing.simulation import Simulation, toy_data, toy_model
from fedloom.testing.suite import AlgorithmSuite

__all__ = ["AlgorithmSuite", "Simulation", "toy_data", "toy_model"]
