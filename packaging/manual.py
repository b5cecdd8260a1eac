"""Write the man pages and shell completions into a directory, from the CLI and from docs/."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import shtab
from argparse_manpage.manpage import Manpage

from teesched import __version__, cli
from teesched.system import native

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGES = {
    "man5/teesched.toml.5": ("configuration.md", "teesched's site file"),
    "man8/spank_tee.8": ("user-guide.md", "the --tee options of sbatch, srun and salloc"),
}


def _inline(text: str) -> str:
    text = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text.replace("\\|", "|"))
    text = text.replace("\\", r"\e").replace("-", r"\-")
    text = re.sub(r"(?<!\S)\*(\w[\w ]*)\*", r"\\fI\1\\fR", text)
    return r"\&" + re.sub(r"(`|\*\*)(.+?)\1", r"\\fB\2\\fR", text)


def from_markdown(name: str, section: str, summary: str, markdown: str) -> str:
    """Convert the few constructs that our pages use: headings, code, tables and lists."""
    out = [f'.TH {name.upper()} {section} "" "teesched {__version__}"', ".nh", ".ad l"]
    out += [".SH NAME", rf"{name} \- {summary}", ".SH DESCRIPTION"]
    in_code, rows = False, 0
    for line in markdown.splitlines()[1:]:
        rows = rows + 1 if line.startswith("|") else 0
        if line.startswith("```"):
            in_code = not in_code
            out.append(".RS 4\n.nf" if in_code else ".fi\n.RE")
        elif in_code:
            out.append(r"\&" + line.replace("\\", r"\e").replace("-", r"\-"))
        elif line.startswith("#"):
            out.append(".SH " + _inline(line.lstrip("# ").replace("`", "")))
        elif rows > 2:
            term, *cells = (cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1])
            out += [".TP", _inline(term), "\n.br\n".join(map(_inline, filter(None, cells)))]
        elif line.startswith("- "):
            out += [r".IP \(bu 2", _inline(line[2:])]
        elif not rows:
            out.append(_inline(line.strip()) if line.strip() else ".PP")
    return "\n".join([*out, ""])


def _from_parser(parser: argparse.ArgumentParser, name: str, summary: str) -> str:
    data = {"project_name": f"teesched {__version__}", "description": summary, "prog": name}
    page = str(Manpage(parser, format="single-commands-section", _data=data))
    # A title of two words would give its second as the section.
    return page.replace(parser.prog.upper(), name.upper(), 1)


def _described(*command: str) -> Any:
    """Return what clap knows of a command; common/options writes it."""
    argv = [str(native.find("teesched")), *command, "--describe-for-manual"]
    return json.loads(subprocess.check_output(argv))


def _declare(parser: argparse.ArgumentParser, described: Any) -> dict[str, argparse.ArgumentParser]:
    """Copy that into `parser`, and return the parsers of its commands."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description, parser.epilog = described["about"], described["epilog"]
    for option in described["options"]:
        value, default = option["value"], option["default"]
        kind: dict[str, Any] = {"metavar": value, "nargs": "+" if option["many"] else None}
        parser.add_argument(
            *option["flags"] or [value],
            help=option["help"] + (f" [default: {default}]" if default else ""),
            **kind if value else {"action": "store_true"},
        )
    commands = {}
    if described["commands"]:
        subparsers = parser.add_subparsers(metavar="COMMAND")
        for command in described["commands"]:
            name = command["name"]
            commands[name] = subparsers.add_parser(name, help=command["about"])
    parser.usage = described["usage"].removeprefix("Usage: ")
    return commands


def _declare_all(parser: argparse.ArgumentParser, *command: str) -> None:
    for name, action in _declare(parser, _described(*command)).items():
        _declare_all(action, *command, name)


def main(folder: Path) -> None:
    parser, front, files = argparse.ArgumentParser(prog="teesched"), _described(), {}
    summaries = {command["name"]: command["about"] for command in front["commands"]}
    for name, command in _declare(parser, front).items():
        if name in cli.COMMANDS:
            cli.declare(command, name)
        else:
            _declare_all(command, name)
        files[f"man1/teesched-{name}.1"] = _from_parser(
            command, f"teesched-{name}", summaries[name]
        )
    files |= {shell: shtab.complete(parser, shell) for shell in ("bash", "zsh")}
    files["man1/teesched.1"] = _from_parser(parser, "teesched", "run sensitive Slurm jobs in TEEs")
    for page, (source, summary) in PAGES.items():
        name, _, section = Path(page).name.rpartition(".")
        files[page] = from_markdown(name, section, summary, (DOCS / source).read_text())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
