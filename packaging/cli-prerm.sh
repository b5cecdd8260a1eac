#!/bin/sh
# Python writes these, so dpkg does not know them.
set -e
find /usr/lib/teesched/python -name __pycache__ -prune -exec rm -r {} +
