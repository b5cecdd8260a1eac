"""The manual's commands run, and its links and keys are real."""

import re
import subprocess
import sys

import pytest

from cluster import ROOT, TEESCHED
from teesched.cli import build_parser
from teesched.site import load_site

SHARED = True
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def shape(line):
    """Without the figures, the platforms and the probe, which depend on the job and the machine."""
    line = re.sub(r"\b(sev|snp|sgx[12])\b", "PLATFORM", line).replace(" and its probe", "")
    return " ".join(re.sub(r"\d[\d.,:]*( (s|min|h|days)\b)?", "N", line).split())


@pytest.mark.parametrize("page", ["README.md", "docs/user-guide.md"])
def test_a_users_commands_run_and_say_what_the_page_shows(cluster, page):
    sessions = re.findall(r"(?ms)^```console\n(.*?)^```", (ROOT / page).read_text())
    lines = "".join(sessions).splitlines()
    commands = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    assert commands
    cluster.write("job.sh", "#!/bin/sh\nseq 100000 | sort -r | head -n 1\n")
    path = {"PATH": f"{TEESCHED.parent}:/usr/bin:/bin"}
    done = cluster.run("bash", "-exc", "\n".join(commands), admin=True, env=path)
    said = {shape(line) for line in (done.stdout + done.stderr).splitlines()} | {"", "..."}
    assert [line for line in lines if not line.startswith("$ ") and shape(line) not in said] == []


def test_the_administrators_commands_parse():
    """Their effects have tests of their own, and clean-tree.sh follows the guide to the letter."""
    commands = re.findall(
        r"^(?:# )?teesched (?!never)(.*)", (ROOT / "docs/admin-guide.md").read_text(), re.MULTILINE
    )
    assert len(commands) > 5
    for command in commands:
        assert build_parser().parse_args(command.split()).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def program_text(path):
    """Without its unit tests, and with each string whole that is written over several lines."""
    text = path.read_text().partition("#[cfg(test)]\nmod tests {")[0]
    return re.sub(r'\\\n\s*|"\s*\n\s*f?"', "", text)


def test_each_error_that_the_manual_quotes_is_in_the_source():
    folders = (
        "cli",
        "common",
        "image",
        "launcher",
        "predictor",
        "sealing",
        "spank_plugin",
        "verifier",
    )
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    texts = [
        program_text(path)
        for path in paths
        if path.suffix in (".c", ".py", ".rs") and "tests" not in path.relative_to(ROOT).parts
    ]
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) > 50

    def is_in_source(quote):
        pattern = re.compile(".*".join(map(re.escape, quote.split(" … "))))
        return any(map(pattern.search, texts))

    assert [quote for quote in quotes if not is_in_source(quote)] == []


def test_every_platform_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    platform = load_site(ROOT / "etc/teesched.toml").platforms["snp"]
    keys = {*platform, *platform["gramine"]} - {"name"}
    keys |= {f"qemu.{key}" for key in platform["qemu"]}
    assert [key for key in keys if f"`{key}`" not in manual and f".{key}]`" not in manual] == []


def test_man_pages_have_no_markdown_left(tmp_path):
    subprocess.run([sys.executable, ROOT / "packaging/manual.py", tmp_path], check=True)
    guide = (tmp_path / "man8/spank_tee.8").read_text()
    assert r"\fIplatform\fR" in guide
    assert re.findall(r"[*`]|\]\(", guide) == []
