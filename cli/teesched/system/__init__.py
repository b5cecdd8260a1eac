"""This installation: its compiled programs, and its files under state_dir."""
