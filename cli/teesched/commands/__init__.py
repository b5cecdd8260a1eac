"""One module for each command that is written in Python. cli/src/commands.rs lists them all.

A module's docstring is its description, `EXAMPLES` ends its help, `add_arguments(parser)` declares
its options and `run(args)` returns its exit code. `args.config` is the `--config` path or None.
"""
