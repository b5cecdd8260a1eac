"""The tree keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import json
import re
import subprocess
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

from cluster import ROOT
from teesched.jobs.audit import Reader
from teesched.jobs.decision import AuditEntry, Decision
from teesched.site import Minimum, Platform, load_site
from teesched.system.launcher import Hardware, hardware

MODULES = {
    ".".join(path.relative_to(ROOT / part).with_suffix("").parts).removesuffix(".__init__"): path
    for part in ("predictor", "cli")
    for path in (ROOT / part / "teesched").rglob("*.py")
}
CRATES = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from {name if name in MODULES else node.module} & MODULES.keys()


def assert_acyclic(edges, depths):
    """Both the files, and the folders at each depth."""
    for depth in depths:
        graph = defaultdict(set)
        for user, used in edges:
            if not (user[: len(used)] == used or used[: len(user)] == user):
                graph[user[:depth]] |= {used[:depth]} - {user[:depth]}
        graphlib.TopologicalSorter(graph).prepare()


def test_python_has_no_import_cycle():
    edges = [(tuple(m.split(".")), tuple(used.split("."))) for m in MODULES for used in imports(m)]
    assert len(edges) > 100
    assert_acyclic(edges, (2, 3))


def test_prediction_does_not_depend_on_the_command_line():
    for module, path in MODULES.items():
        if path.is_relative_to(ROOT / "predictor") and module != "teesched.__main__":
            assert all(MODULES[used].is_relative_to(ROOT / "predictor") for used in imports(module))


@pytest.mark.parametrize("crate", [crate for crate in CRATES if (ROOT / crate / "src").is_dir()])
def test_rust_has_no_cycle_between_modules(crate):
    source = ROOT / crate / "src"
    files = {
        tuple(p for p in path.relative_to(source).with_suffix("").parts if p != "mod"): path
        for path in source.rglob("*.rs")
    }
    edges = []
    for module, path in files.items():
        code = path.read_text().partition("mod tests {")[0]
        for start, names, group in re.findall(
            r"(?<!`)\b(crate|super)((?:::\w+)*)(?:::{(.*?)})?", code
        ):
            for last in re.findall(r"\w+", group) or [""]:
                used = (*(module[:-1] if start == "super" else ()), *names.split("::")[1:], last)
                known = [used[:n] for n in range(1, len(used) + 1) if used[:n] in files]
                edges += [(module, name) for name in known[-1:]]
    assert files
    assert_acyclic(edges, (1, 2, 3))


def test_no_two_top_level_folders_need_each_other():
    cargo = ["cargo", "metadata", "--format-version=1", "--no-deps", "--offline"]
    pairs = [
        (crate["manifest_path"], used["path"])
        for crate in json.loads(subprocess.check_output(cargo, cwd=ROOT))["packages"]
        for used in crate["dependencies"]
        if "path" in used
    ]
    # `python -m teesched` only starts the command line.
    modules = MODULES.keys() - {"teesched.__main__"}
    pairs += [(MODULES[module], MODULES[used]) for module in modules for used in imports(module)]
    edges = {tuple(Path(path).relative_to(ROOT).parts[:1] for path in pair) for pair in pairs}
    assert {(("launcher",), ("image",)), (("cli",), ("predictor",))} <= edges
    assert_acyclic(edges, (1,))
    with pytest.raises(graphlib.CycleError):
        assert_acyclic({*edges, (("image",), ("sealing",))}, (1,))


def test_the_qemu_back_end_knows_nothing_of_slurm():
    files = list((ROOT / "launcher/src/qemu").rglob("*.*"))
    assert files
    assert [path.name for path in files if re.search("(?i)slurm|srun", path.read_text())] == []


def test_a_wheel_gets_every_package_of_the_command_line():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for path in (ROOT / "cli/teesched").glob("[!_]*"):
        assert setuptools["package-dir"][f"teesched.{path.name}"] == str(path.relative_to(ROOT))


def test_pythons_types_name_only_keys_that_rust_writes():
    site = load_site(ROOT / "common/tests/data/site-1.toml")
    entries = Reader().entries([ROOT / "tests/slurm/data/audit-1-every-key.jsonl"])
    entry = next(entry for entry in entries if entry["decision"])
    written = {
        Platform: next(iter(site.platforms.values())),
        Minimum: site.minimums[0],
        Hardware: hardware(),
        AuditEntry: entry,
        Decision: entry["decision"],
    }
    for kind, value in written.items():
        assert kind.__annotations__.keys() <= value.keys()
    assert not load_site(ROOT / "etc/occlum.toml").platform("occlum")["can_fork"]
