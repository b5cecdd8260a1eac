"""`python -m teesched`."""

import sys

from teesched.system import native

native.become([native.find("teesched"), *sys.argv[1:]])
