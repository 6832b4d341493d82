"""The run folder: its checkpoints, tables, plots and report. Reading a run needs no torch."""
