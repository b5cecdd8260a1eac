"""The commands that are written in Python: parse, run one, print one error.

`teesched` itself is cli/src. It passes these their name and their words.
"""

import argparse
import errno
import importlib
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from teesched import commands
from teesched._core import TeeschedError

COMMANDS = sorted(path.stem for path in Path(commands.__file__).parent.glob("[!_]*.py"))

# These get the words after `--` as `args.command`. For the others, `--` only ends the options.
TAKE_WORDS = ("predict", "sandbox")


def declare(parser: argparse.ArgumentParser, name: str) -> None:
    """Give `parser` the help and the options of a command."""
    module = importlib.import_module(f"teesched.commands.{name}")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = module.__doc__
    parser.epilog = f"examples:\n{module.EXAMPLES}"
    parser.set_defaults(run=module.run)
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="the site file (default: $TEESCHED_CONFIG, else teesched.toml beside slurm.conf)",
    )
    module.add_arguments(parser)


def build_parser(names: Iterable[str] = COMMANDS) -> argparse.ArgumentParser:
    """Build the parser. Only the commands in `names` are imported, which keeps start-up short."""
    parser = argparse.ArgumentParser(prog="teesched")
    subparsers = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    for name in names:
        declare(subparsers.add_parser(name), name)
    return parser


def _fill_closed_streams() -> None:
    """Python leaves a closed stream as None. The stand-ins close on exec, as a command expects."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def _discard_output() -> None:
    """Otherwise Python tries again to write it at exit, and prints a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(words: list[str]) -> argparse.Namespace:
    name = words[0] if words else ""
    own = words[: words.index("--")] if name in TAKE_WORDS and "--" in words else words
    args = build_parser([name] if name in COMMANDS else COMMANDS).parse_args(own)
    args.command = words[len(own) + 1 :]
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run the CLI."""
    _fill_closed_streams()
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        code: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except (TeeschedError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}; check the path and its permissions"
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"cannot write the output: {error.strerror}; free some space"
            _discard_output()
        print(f"teesched: {message}", file=sys.stderr)
        return 1
    except MemoryError:
        print("teesched: out of memory; give a smaller file, or raise `ulimit -v`", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code
