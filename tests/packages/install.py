"""What `make install`, `make deb`, `make rpm` and pip deliver."""

import os
import re
import subprocess
import sys
import tarfile
from io import BytesIO

import pytest

from cluster import ROOT
from sealing import Laptop
from teesched import __version__, slurm

PARTS = ("client", "node", "guests", "controller")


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
        ("teesched-seal", "14-0"),
        ("teesched-broker", "--listen"),
        ("teesched", "unseal"),
        ("teesched.toml", "key_slot_gres"),
        ("spank_tee", "--tee-record"),
    ]:
        shown = subprocess.run(
            ["man", "--warnings", "-M", prefix / "share/man", page], capture_output=True, text=True
        )
        assert (says in shown.stdout, shown.stderr) == (True, "")
    complete = 'source "$0"; COMP_WORDS=(teesched "$@"); COMP_CWORD=$#; _shtab_teesched'
    script = prefix / "share/bash-completion/completions/teesched"
    for words, word in [
        ("pre", "predict"),
        ("seal --scr", "--scratch"),
        ("broker serve --l", "--listen"),
    ]:
        said = output("bash", "-c", f"{complete}; echo $COMPREPLY", script, *words.split())
        assert said == f"{word}\n"
    script = prefix / "share/zsh/vendor-completions/_teesched"
    assert "--scratch" in script.read_text()
    output("zsh", "-n", script)

    # It is the installed copy that runs, not the checkout.
    (prefix / "lib/teesched/teesched-profile").unlink()
    assert subprocess.run([cli, "profile", "--", "/bin/true"], cwd=tmp_path).returncode == 1
    make("uninstall", *where)
    assert files(tmp_path / "stage") == []


def contents(archive):
    """Each file's owner, mode, link and bytes."""
    with tarfile.open(fileobj=BytesIO(archive)) as tar:
        return {
            m.name: (m.uname, m.gname, m.mode, m.linkname, m.isfile() and tar.extractfile(m).read())
            for m in tar
            if not m.isdir()
        }


def test_the_rpms_hold_the_same_files_as_the_debs(debs, rpms):
    assert rpms.keys() == debs.keys() == {"teesched", *(f"teesched-{part}" for part in PARTS)}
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


def test_only_a_node_for_guests_gets_slurms_daemons(debs, rpms):
    of_debs = {name: output("dpkg-deb", "-f", deb, "Depends") for name, deb in debs.items()}
    of_rpms = {name: output("rpm", "-qp", "--requires", rpm) for name, rpm in rpms.items()}
    for needs, wanted in [
        (of_debs, {"slurmctld", "slurmd", "slurm-client"}),
        (of_rpms, {"slurm-slurmctld", "slurm-slurmd"}),
    ]:
        names = {name: set(re.split(r"[,\s]+", text)) for name, text in needs.items()}
        assert wanted | {"munge", "teesched-node", "teesched-client"} <= names["teesched-guests"]
        wanted.add("teesched-guests")
        assert [name for name in names if names[name] & wanted] == ["teesched-guests"]


def test_the_client_is_tied_to_no_cluster(debs, rpms):
    deb, rpm = debs["teesched-client"], rpms["teesched-client"]
    needs = output("dpkg-deb", "-f", deb, "Depends") + output("rpm", "-qp", "--requires", rpm)
    assert re.findall("slurm|munge|python|teesched", needs) == []
    assert deb.name.startswith(f"teesched-client_{__version__}_")
    assert rpm.name.startswith(f"teesched-client-{__version__}-1.") and "slurm" not in rpm.name


def test_no_file_is_in_two_packages(debs):
    paths = [
        path
        for deb in debs.values()
        for path in contents(subprocess.check_output(["dpkg-deb", "--fsys-tarfile", deb]))
    ]
    assert "./usr/bin/teesched" in paths and len(paths) == len(set(paths))


@pytest.mark.timeout(1800)
def test_pip_gives_the_clients_commands(tmp_path):
    """From a git URL, so only what is committed takes part."""
    output(sys.executable, "-m", "venv", tmp_path)
    pip = [tmp_path / "bin/pip", "install", f"git+file://{ROOT}"]
    output(*pip, env=os.environ | {"CARGO_TARGET_DIR": str(ROOT / "build/pip")})
    laptop = Laptop()
    laptop.program, laptop.entry = [tmp_path / "bin/teesched"], []
    with laptop.scratch, laptop.broker() as laptop.url:
        assert laptop.teesched("--version") == f"teesched {__version__}\n"
        assert f"\nVersion: {__version__}\n" in output(pip[0], "show", "teesched")
        laptop.teesched("image", "build", "-o", "guest", "--cache", ROOT / "build/kernel")
        assert "missing" in laptop.rejection(laptop.seal("true", "--image=guest"))
        assert "not a receipt" in laptop.teesched("verify", "job.sh", code=1)
        laptop.teesched("profile", "--", "true")
        assert "sev-snp" in laptop.teesched("predict", "profile.json")
