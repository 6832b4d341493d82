"""A drop-in for PFLlib's commands. It translates them into fedloom's settings, and trains nothing itself."""
