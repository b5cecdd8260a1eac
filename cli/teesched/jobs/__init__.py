"""What became of jobs: in Slurm, in receipts and in the audit log."""
