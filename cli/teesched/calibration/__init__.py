"""Timing a platform on the site's own nodes: the plan, its Slurm jobs and the store of results."""
