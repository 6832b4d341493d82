"""Runs clients' work fast: recorded steps, kernels, worker processes and GPUs."""
