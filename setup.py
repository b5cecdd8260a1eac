"""Cargo.toml owns the version. All else is in pyproject.toml."""

import tomllib
from pathlib import Path

from setuptools import setup

setup(version=tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["package"]["version"])
