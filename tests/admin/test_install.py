"""What `make install`, `make deb` and `make rpm` deliver."""

import subprocess
import sys
import tarfile
from io import BytesIO

import pytest

from cluster import ROOT, TEESCHED
from teesched import slurm
from teesched.cli import COMMANDS


def output(*argv, **options):
    return subprocess.check_output(argv, text=True, **options)


def make(*words):
    return output("make", "--no-print-directory", "-C", ROOT, *words)


def files(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]


def test_an_installation_works_by_itself_and_uninstalls_whole(tmp_path):
    where = (f"DESTDIR={tmp_path}/stage", "PREFIX=/opt/tee")
    make("install", *where, f"CLI_PYTHON={sys.executable}")
    prefix = tmp_path / "stage/opt/tee"
    cli, own = prefix / "bin/teesched", {"cwd": tmp_path, "env": {}}
    output(cli, "profile", "-o", "p.json", "--", "/bin/true", **own)
    assert "sev-snp" in output(cli, "predict", "p.json", **own)
    assert "/opt/tee/lib/teesched/spank" in (prefix / "share/teesched/plugstack.conf").read_text()

    for page, says in [
        ("teesched-predict", "--json"),
        ("teesched.toml", "key_slot_gres"),
        ("spank_tee", "--tee-record"),
    ]:
        shown = subprocess.run(
            ["man", "--warnings", "-M", prefix / "share/man", page], capture_output=True, text=True
        )
        assert (says in shown.stdout, shown.stderr) == (True, "")
    complete = (
        'source "$0"; COMP_WORDS=(teesched pre); COMP_CWORD=1; _shtab_teesched; echo $COMPREPLY'
    )
    assert (
        output("bash", "-c", complete, prefix / "share/bash-completion/completions/teesched")
        == "predict\n"
    )

    # It is the installed copy that runs, not the checkout.
    (prefix / "lib/teesched/teesched-profile").unlink()
    assert subprocess.run([cli, "profile", "--", "/bin/true"], cwd=tmp_path).returncode == 1
    make("uninstall", *where)
    assert files(tmp_path / "stage") == []


@pytest.fixture(scope="module")
def debs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("debs")
    output(ROOT / "packaging/deb.sh", folder)
    return {deb.name.split("_")[0]: deb for deb in folder.iterdir()}


@pytest.fixture(scope="module")
def rpms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpms")
    output(ROOT / "packaging/rpm.sh", folder)
    return {rpm.name.rsplit("-", 2)[0]: rpm for rpm in folder.iterdir()}


def contents(archive):
    """Each file's owner, mode, link and bytes."""
    with tarfile.open(fileobj=BytesIO(archive)) as tar:
        return {
            m.name: (m.uname, m.gname, m.mode, m.linkname, m.isfile() and tar.extractfile(m).read())
            for m in tar
            if not m.isdir()
        }


def test_the_rpms_hold_the_same_files_as_the_debs(debs, rpms):
    assert rpms.keys() == debs.keys() == {"teesched", "teesched-node", "teesched-controller"}
    for name, rpm in rpms.items():
        ours = contents(subprocess.check_output(["rpm2archive", "-n", "-"], input=rpm.read_bytes()))
        theirs = contents(subprocess.check_output(["dpkg-deb", "--fsys-tarfile", debs[name]]))
        assert ours.keys() == theirs.keys()
        assert ours and [path for path in ours if ours[path] != theirs[path]] == []


def test_rpms_are_tied_to_slurm_and_keep_python_off_the_nodes(rpms):
    major, minor, micro = slurm.release()
    requires = {name: output("rpm", "-qp", "--requires", rpm) for name, rpm in rpms.items()}
    assert f"slurm = {major}.{minor:02}.{micro}\n" in requires["teesched-controller"]
    for need in (f"slurm >= {major}.{minor:02}\n", f"slurm < {major}.{minor:02}.99", "libmunge.so"):
        assert need in requires["teesched-node"]
    assert [name for name, needs in requires.items() if "python" in needs] == ["teesched"]


def test_debs_are_tied_to_slurm_and_keep_python_off_the_nodes(debs):
    major, minor, micro = slurm.release()
    depends = {name: output("dpkg-deb", "-f", deb, "Depends") for name, deb in debs.items()}
    assert f"(<< {major}.{minor:02}.{micro + 1})" in depends["teesched-controller"]
    assert f"(>= {major}.{minor:02})" in depends["teesched-node"]
    assert [name for name, needs in depends.items() if "python" in needs] == ["teesched"]


@pytest.mark.parametrize("plugin", ["spank_tee.so", "job_submit_tee.so"])
def test_plugins_export_only_slurms_symbols(plugin):
    names = output(
        "nm", "-D", "--defined-only", "--format=just-symbols", ROOT / "build" / plugin
    ).split()
    assert "plugin_version" in names
    slurms = (
        "plugin_",
        "slurm_spank_",
        "spank_plugin_version",
        "job_submit",
        "job_modify",
        "init",
        "fini",
    )
    assert [name for name in names if not name.startswith(slurms)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command):
    assert f"teesched {command}" in output(TEESCHED, command, "--help").partition("examples:")[2]
