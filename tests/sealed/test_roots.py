"""What `seal --root` takes and refuses, and what a script sees of its root."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from cluster import ROOT
from images import OCI, Layout, add_programs, digest, docker_save, put, sif, tar
from sealing import HEADER, busybox_root, upload

VM = True
SCRIPTS = ".singularity.d/env"
BUSYBOX = Path(shutil.which("busybox") or "busybox").read_bytes()
# `seal` runs nothing of a root's, so the start of a static program can stand for it.
STATIC = BUSYBOX[:4096]
BASE = tar({"bin/sh": STATIC, "gone": b"", "old/a": b"", "secret": b"s", "twin": "=>secret"})
TOP = tar({".wh.gone": b"", "old/.wh..wh..opq": b"", "old/b": b"", "closed": b"c"}, mode=0)
OTHER = tar({"bin/sh": STATIC, "other": b""})
LAYERS = [BASE, TOP]


def modes(bundle):
    """Of the root's regular files."""
    listing = subprocess.check_output(["unsquashfs", "-lln", bundle / "root.img"], text=True)
    rows = [line.split() for line in listing.splitlines() if line.startswith("-")]
    assert {row[1] for row in rows} == {"65534/65534"}
    return {row[-1].removeprefix("squashfs-root/"): row[0] for row in rows}


def refusal(laptop, cluster, root, script=HEADER, *options):
    laptop.write("bad.sh", script)
    jobs = cluster.layout.broker / "jobs"
    before = {*laptop.folder.iterdir(), *jobs.iterdir()}
    words = ["bad.sh", f"--root={root}", "--allow-emulated", "-o", "new", *options]
    said = laptop.teesched("seal", *words, code=1)
    assert {*laptop.folder.iterdir(), *jobs.iterdir()} == before
    return said


def small_tree(laptop, files=None):
    tree = laptop.new_name()
    for name in ("bin/sh", "usr/bin/env"):
        laptop.write(tree / name, STATIC).chmod(0o755)
    put(tree, files or {})
    return tree


def buildx(layout):
    images = [layout.image([OTHER], arch="arm64"), layout.image(LAYERS), layout.attestation()]
    absent = {"digest": digest(b"absent"), "platform": {"os": "linux", "architecture": "s390x"}}
    return {"1.0": layout.index(layout.index(*images, absent))}


FORMS = {
    "buildx": (buildx, ""),
    "zstd": (lambda layout: {"1.0": layout.image(LAYERS, OCI + "layer.v1.tar+zstd")}, ""),
    "plain": (lambda layout: dict.fromkeys("ab", layout.image(LAYERS, OCI + "layer.v1.tar")), ""),
    "docker": (
        lambda layout: {
            "hub:5000/lab/tools:2": layout.image(
                LAYERS, "application/vnd.docker.image.rootfs.diff.tar.gzip"
            ),
            "hub:5000/lab/tools:3": layout.image([OTHER]),
        },
        ":hub:5000/lab/tools:2",
    ),
}
FILES = {"bin/sh", "secret", "twin", "old/b", "closed"}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_oci_layouts_and_archives(laptop, form, packed):
    layout, (tags, tag), path = Layout(), FORMS[form], Path(f"{laptop.new_name()}:x")
    layout.name(tags(layout))
    path = laptop.write(path, tar(layout.files)) if packed else layout.write(path)
    found = modes(laptop.seal("true", f"--root={path}{tag}"))
    assert (set(found), found["closed"]) == (FILES, "-r--------")


def test_a_gzipped_archive_of_an_old_docker_with_two_tags(laptop, cluster):
    saved = docker_save({"other:latest": [BASE, OTHER], "tools:1.0": LAYERS})
    path = laptop.write("saved.tar.gz", gzip.compress(saved))
    assert set(modes(laptop.seal("true", f"--root=docker-archive:{path}:1.0"))) == FILES
    assert "other" in modes(laptop.seal("true", f"--root={path}:other"))
    for root in (path, f"{path}:2.0"):
        assert '["other:latest", "tools:1.0"]' in refusal(laptop, cluster, root)


@pytest.mark.parametrize("compressor", ["gzip", "zstd", "lz4", "xz"])
def test_sifs_with_closed_and_special_files(laptop, compressor):
    odd = ["shut d 0 0 0", "shut/closed f 0 0 0 echo", "null c 666 0 0 1 3", "socket i 600 0 0 s"]
    extra = [word for entry in odd for word in ("-p", entry)]
    path = sif(small_tree(laptop), laptop.new_name(), "-comp", compressor, *extra)
    assert modes(laptop.seal("true", f"--root={path}"))["shut/closed"] == "-r--------"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file_system": 2}, "is ext3"),
        ({"file_system": 5}, "is encrypted"),
        ({"kind": 0x400A}, "is an OCI-SIF"),
        ({"arch": b"04"}, "is for arm64"),
    ],
)
def test_other_sifs_are_refused_by_name(laptop, cluster, change, message):
    assert message in refusal(laptop, cluster, sif(small_tree(laptop), laptop.new_name(), **change))


def test_images_that_are_foreign_damaged_or_elsewhere(laptop, cluster):
    def said(layout):
        return refusal(laptop, cluster, laptop.write("image.tar", tar(layout.files)))

    layout = Layout()
    layout.name({"1": layout.image(LAYERS, arch="arm64")})
    assert "it is for linux/arm64" in said(layout)
    layout.name({"1": {"digest": "sha256:../../../job.sh"}})
    assert "is not a digest" in said(layout)
    layout.name({"1": layout.image([BASE], OCI + "layer.v1.tar")})
    layout.files["blobs/sha256/" + digest(BASE)[7:]] = OTHER
    assert "mismatch" in said(layout)
    assert "apptainer build tools.sif docker://x" in refusal(laptop, cluster, "docker://x")
    assert "unpack it" in refusal(laptop, cluster, laptop.write("files.tar", BASE))


def test_an_image_reaches_nothing_outside_itself(laptop, cluster):
    outside = laptop.write("outside/kept", "private").parent
    os.chown(outside, laptop.folder.stat().st_uid, -1)
    climb = "../" * 20 + str(outside)
    escapes = {"door": f"->{outside}", "door/new": b"", f"{climb}/up": b"", "door/.wh.kept": b""}
    layout = Layout()
    layout.name({"1": layout.image([BASE, tar(escapes)], OCI + "layer.v1.tar")})
    laptop.seal("true", f"--root={layout.write(laptop.new_name())}")
    assert [path.name for path in outside.iterdir()] == ["kept"]

    linked = layout.write(laptop.new_name())
    put(linked, {"blobs/sha256/" + digest(BASE)[7:]: f"->{laptop.write('base.tar', BASE)}"})
    assert "leads out of it" in refusal(laptop, cluster, linked)
    layout.name({"1": layout.image([BASE, tar({"copy": f"=>{climb}/kept"})])})
    assert "umoci failed" in refusal(laptop, cluster, layout.write(laptop.new_name()))


ENV = "/usr/bin/env"
TOOL = {"opt/bin/tool": "->/bin/sh"}
ACTIVATES = {f"{SCRIPTS}/90-a.sh": ". /opt/activate\n", "opt/activate": ""}
GUARDED = "[ a ] &&\n. /a\necho done\nif b; then\n. /a\nfi\nf() {\n. /a\n}\n. /a 2>/dev/null || :"
SETS_PATH = {f"{SCRIPTS}/90-environment.sh": 'export PATH="/opt/bin:$PATH"\n'}


@pytest.mark.parametrize(
    ("line", "files", "message"),
    [
        ("/usr/bin/python3", {}, "has no /usr/bin/python3"),
        ("/bin/tool", {"bin/tool": "->/usr/bin/dash"}, "has no /bin/tool"),
        ("/bin/tool", {"bin/tool": "->tool"}, "has no /bin/tool"),
        ("/bin/tool", {"bin/tool": "#!/bin/absent\n"}, "has no /bin/absent"),
        ("/bin/tool", {"bin/tool": "text"}, "neither a program"),
        ("/bin", {}, "not an executable file"),
        (f"{ENV} tool", TOOL, "has no tool on its PATH"),
        (f"{ENV} tool", TOOL | {f"{SCRIPTS}/90-a.sh": "export A=b\n"}, "has no tool on its PATH"),
        (f"{ENV} tool", ACTIVATES, "has no tool on its PATH"),
        (f"{ENV} -S A=b tool -x", {}, "has no tool on its PATH"),
        (f"{ENV} sh -e", {}, "env -S sh -e"),
        ("/tmp/tool", {"tmp/tool": "->/bin/sh"}, "needs the root's /tmp/tool"),
        ("/bin/sh", SETS_PATH | {"opt": "->tmp", "tmp/bin/a": ""}, "needs the root's /tmp/bin"),
        ("/bin/sh\ncat /tmp/ref.fa", {"tmp/ref.fa": ""}, "needs the root's /tmp/ref.fa"),
        ("/bin/sh", {f"{SCRIPTS}/90-a.sh": "A=1\nsource /opt/conda.sh\n"}, "reads /opt/conda.sh"),
        ("/bin/sh", {f"{SCRIPTS}/90-a.sh": "if a; then b; fi; . ~/.bashrc"}, "reads ~/.bashrc"),
        (f"{ENV} tool", TOOL | {f"{SCRIPTS}/90-a.sh": 'export D="$(date)"'}, "no tool on its PATH"),
        ("/bin/sh\n#SBATCH --export=PATH=/tmp/bin", {"tmp/bin/a": ""}, "the root's /tmp/bin"),
        ("/bin/sh\ncat /input/ref.fa", {"input/ref.fa": ""}, "needs the root's /input/ref.fa"),
    ],
)
def test_a_sif_that_cannot_start_the_script_is_refused(laptop, cluster, line, files, message):
    path = sif(small_tree(laptop, files), laptop.new_name())
    assert message in refusal(laptop, cluster, path, f"#!{line}\n")


@pytest.mark.parametrize(
    ("line", "files", "options"),
    [
        (f"{ENV} tool", TOOL | SETS_PATH, []),
        (f"{ENV} tool", TOOL | ACTIVATES, []),
        ("/bin/sh\nls /tmp/$A", {f"{SCRIPTS}/90-a.sh": GUARDED, "tmp/left": ""}, []),
        (f"{ENV} tool", TOOL, ["--env=PATH=/opt/bin"]),
        (f" {ENV} -S PATH=/opt/bin tool -x", TOOL, []),
        ("/input/bin/sh -e", {"input/unused": ""}, ["--input=root/bin"]),
    ],
)
def test_what_would_run_is_sealed(laptop, line, files, options):
    tree = small_tree(laptop, files)
    assert "bin/sh" in modes(laptop.seal("", f"--root={tree}", *options, header=f"#!{line}\n"))


def test_the_interpreter_s_cpu_mode_loader_and_libraries(laptop, cluster):
    tree, script = laptop.new_name(), "#!/bin/bash\n"
    add_programs(tree, "bash")
    library = next(tree.rglob("libtinfo*"))
    (tree / "opt").mkdir()
    library.rename(tree / "opt" / library.name)
    assert f"has no {library.name}" in refusal(laptop, cluster, tree, script)
    laptop.seal("", f"--root={tree}", "--env=LD_LIBRARY_PATH=/opt", header=script)
    put(tree, {"etc/ld.so.cache": f"\0/opt/{library.name}\0"})
    laptop.seal("", f"--root={tree}", header=script)
    (tree / "lib64/ld-linux-x86-64.so.2").unlink()
    assert "the loader of /bin/bash" in refusal(laptop, cluster, tree, script)
    (tree / "bin/bash").write_bytes(STATIC[:18] + b"\xb7\0" + STATIC[20:])
    assert "is for arm64" in refusal(laptop, cluster, tree, script)
    (tree / "bin/bash").chmod(0o644)
    assert "not an executable file" in refusal(laptop, cluster, tree, script)


def read_script(tmp_path, text):
    (tmp_path / "90.sh").write_text(text)
    steps = ["set PATH=/usr/bin:/bin", f"read {tmp_path}/90.sh", "--", "sh", "-c", 'echo "ran $A"']
    reader = ["bash", "-p", ROOT / "sealing/src/seal/root/environment.sh"]
    return subprocess.run([*reader, *steps], capture_output=True, text=True, env={"OWN": "job"})


@pytest.mark.parametrize(
    "text",
    [
        "source /absent && true",
        "absent",
        'eval "$(absent hook)"',
        "if then",
        "exit 0",
        "exec true",
        "set -e; false",
        "set -u; echo $UNSET",
        "activate() { echo no such environment >&2; return 1; }; activate; export A=1",
        "ls /absent; export A=1",
        "echo no such environment >&2; return 1",
    ],
)
def test_a_failed_environment_script_stops_the_job(tmp_path, text):
    done = read_script(tmp_path, text)
    assert (done.returncode, done.stdout) == (127, "")
    assert "not started, because" in done.stderr
    assert "90.sh" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("export A=1; echo hello >&2; [ -f /absent ] && . /absent", "hello\n"),
        ("export A=1; echo 17 >&2; command -v absent >/dev/null && export B=1", "17\n"),
        ("f() { echo WARNING >&2; A=1; }; f; grep -q x /dev/null; export A", "WARNING\n"),
        ("grep -q x /dev/null; ls /absent 2>/dev/null; declare -x A=1", ""),
        ("export LC_ALL=xx_XX.UTF-8 UID=5; export A=${OWN:-1}", ""),
        ("set -euo pipefail; IFS=1; trap exit ERR; set -- 1; cd /; export A=$1", ""),
    ],
)
def test_harmless_environment_scripts(tmp_path, text, said):
    done = read_script(tmp_path, text)
    assert (done.stdout, done.stderr) == ("ran 1\n", said)


def streams(cluster, laptop, script, *options):
    bundle = upload(cluster, laptop.seal(script, *options))
    assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
    result = laptop.unseal(bundle)
    assert (result / "stderr").read_text() == ""
    return (result / "stdout").read_text().splitlines()


@pytest.mark.slow
def test_a_job_in_an_awkward_sif(cluster, laptop):
    tree = busybox_root(laptop.new_name())
    add_programs(tree, "getent")
    files = {
        f"{SCRIPTS}/10-docker2singularity.sh": 'export PATH=/bin FROM="${FROM:-image}" LC_ALL=xx',
        f"{SCRIPTS}/20-a.sh": 'export Q="${Q:-20}"',
        f"{SCRIPTS}/90-environment.sh": "source /opt/activate study; export OWN=image; cd /opt",
        f"{SCRIPTS}/99-late.sh": 'export LATE="$OWN"',
        "opt/activate": "all=(none $1); [[ $1 == s* ]] && export PATH=/root/${all[1]}:$PATH",
        "root/study/tool": "#!/bin/sh\necho 2.0",
        "bin/tool": "#!/bin/sh\necho 1.0",
        "usr/etc/hosts": "->/run/hosts",
        "usr/etc/passwd": "nobody:x:99:99::/:/bin/false\nlab:x:1000:1000::/:/bin/sh",
        "usr/etc/nsswitch.conf": "passwd: sss\nhosts: dns\n",
        "state/kept": "kept\n",
        "etc": "->/usr/etc",
        "var": "->state",
        "tmp": "->/absent",
        "output": "a file",
        "input/unused": "",
    }
    put(tree, files)
    (tree / "root").chmod(0o700)
    path = sif(tree, laptop.new_name(), "-comp", "lz4", "-p", "closed f 0 0 0 echo open")
    script = """#SBATCH --export=Q=30
        set -e
        tool; echo "$Q $FROM $OWN $LATE $1 $PWD"; cat /closed /var/kept
        echo $(whoami) $(id -gn) $(getent passwd $(id -u) lab | cut -d: -f6) $HOME
        for name in localhost $(hostname); do getent ahostsv4 $name | cut -d' ' -f1 | uniq; done
        touch ~/a /var/tmp/b /dev/shm/c /output/d; ls /input /dev/fd/1 /dev/pts/ptmx | xargs
    """
    assert streams(cluster, laptop, script, f"--root={path}", "--env=OWN=$(a)", "--", "b  c") == [
        "2.0",
        "30 image $(a) $(a) b  c /output",
        "open",
        "kept",
        "nobody nogroup /tmp / /tmp",
        "127.0.0.1",
        "127.0.1.1",
        "/dev/fd/1 /dev/pts/ptmx /input:",
    ]


@pytest.mark.slow
def test_a_job_in_an_oci_image_with_no_etc(cluster, laptop):
    layout = Layout()
    layer = tar({"opt/busybox": BUSYBOX, "bin/sh": "->/opt/busybox", "var": b"a file"})
    layout.name({"1": layout.image([layer], env=("PATH=/opt:/bin", "HOME=/root", "A=1", "B=1"))})
    script = 'echo "$PATH $HOME $A$B"; busybox whoami; : > /var/tmp/a'
    assert streams(
        cluster, laptop, script, f"--root={layout.write(laptop.new_name())}", "--env=B=2"
    ) == [
        "/opt:/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin /tmp 12",
        "nobody",
    ]
