"""A private Slurm cluster on loopback, with the plugins loaded and emulated platforms."""
