"""The `teesched` command: parse, run one command, print one error."""

import argparse
import errno
import importlib
import os
import signal
import sys
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path

from teesched._core import TeeschedError, __version__

COMMANDS = {
    "profile": "measure a native run",
    "predict": "show each platform's slowdown, and the decision",
    "explain": "show where a job went and why",
    "launch": "run a command in a platform, outside Slurm",
    "verify": "check a job's attestation evidence",
    "audit": "show which of a study's jobs ran protected",
    "seal": "encrypt a job, so that the cluster cannot read it",
    "unseal": "check and decrypt a sealed job's result",
    "broker": "keep sealed jobs' keys, and release them to attested guests",
    "evaluate": "score the models on held-out programs",
    "calibrate": "time the benchmark suite on a platform",
    "train": "fit a model to published and site measurements",
    "model": "list, show, promote or roll back models",
    "report": "write an HTML page on how well a model fits",
    "stats": "count decisions, and how finished jobs fitted their limits",
    "load": "write the snapshot of the queue that routing reads",
    "init": "draft teesched.toml from the running cluster",
    "doctor": "check the installation and this node's hardware",
    "image": "build the guest kernel and initramfs",
    "sandbox": "run a private Slurm cluster on loopback",
}

# These get the words after `--` as `args.command`. For the others, `--` only ends the options.
TAKE_WORDS = ("profile", "predict", "launch", "verify", "seal", "sandbox")

EPILOG = """\
examples:
  teesched profile -o align.json -- ./align.sh sample.fq
  teesched predict align.json --mem 8G --cpus 4 --time 2:00:00
  sbatch --tee=confidential --tee-profile=align.json job.sh

exit codes:
  0   success
  1   a check failed, or the input was wrong
  2   an option was unknown or malformed
  78  a launch was refused, or a sealed result was rejected
  profile, launch, unseal, sandbox run and sandbox shell pass on the exit code of their command.
"""


def build_parser(loaded: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Build the parser. Only the commands in `loaded` are imported, which keeps start-up short."""
    parser = argparse.ArgumentParser(
        prog="teesched",
        description="Run sensitive Slurm jobs in the cheapest TEE that protects them enough.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"teesched {__version__}")
    _add_config(parser, default=None)
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=parser.formatter_class)
        if name in loaded:
            module = importlib.import_module(f"teesched.commands.{name}")
            command.description = module.__doc__
            command.epilog = f"examples:\n{module.EXAMPLES}"
            command.set_defaults(run=module.run)
            _add_config(command, default=argparse.SUPPRESS)
            module.add_arguments(command)
    return parser


def _add_config(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        default=default,
        metavar="FILE",
        help="the site file (default: $TEESCHED_CONFIG, else teesched.toml beside slurm.conf)",
    )


def _fill_closed_streams() -> None:
    """Python leaves a closed stream as None. The stand-ins close on exec, as a command expects."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def _discard_output() -> None:
    """Otherwise Python tries again to write it at exit, and prints a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(words: list[str]) -> argparse.Namespace:
    split = words.index("--") if "--" in words else len(words)
    # Before the command's name, only --config takes a value.
    names = (
        word
        for before, word in pairwise(["", *words[:split]])
        if word in COMMANDS and not (before and "--config".startswith(before))
    )
    name = next(names, "")
    own = words[:split] if name in TAKE_WORDS else words
    args = build_parser(loaded=[name]).parse_args(own)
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
