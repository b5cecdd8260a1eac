"""`python -m teesched`."""

from teesched.cli import main

raise SystemExit(main())
