"""Write the man pages and shell completions into a directory, from the CLI and from docs/."""

import argparse
import re
import sys
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

from teesched import __version__
from teesched.cli import COMMANDS, build_parser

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
    return str(Manpage(parser, format="single-commands-section", _data=data))


def main(folder: Path) -> None:
    parser = build_parser()
    files = {shell: shtab.complete(parser, shell) for shell in ("bash", "zsh")}
    files["man1/teesched.1"] = _from_parser(parser, "teesched", "run sensitive Slurm jobs in TEEs")
    (commands,) = (a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for name, summary in COMMANDS.items():
        files[f"man1/teesched-{name}.1"] = _from_parser(commands[name], f"teesched-{name}", summary)
    for page, (source, summary) in PAGES.items():
        name, _, section = Path(page).name.rpartition(".")
        files[page] = from_markdown(name, section, summary, (DOCS / source).read_text())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
