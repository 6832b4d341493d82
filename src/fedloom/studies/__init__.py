"""Questions that take several runs: sweeps, and whether federating pays."""
