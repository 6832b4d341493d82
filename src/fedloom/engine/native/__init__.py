"""Compiles a recorded step to machine code for this CPU."""
