"""Builds the parts of a run from its settings and drives the rounds."""
