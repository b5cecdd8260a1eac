"""The site's models: training one, comparing two, and choosing the one that slurmctld uses."""
