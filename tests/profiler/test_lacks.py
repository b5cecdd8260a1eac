"""What `--probe` says an enclave would lack, for real programs run by an ordinary user."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

TRACE = ("-o", "out.json", "--probe", "--no-ssbd", "--count-budget=0")
EXAMPLES = "/usr/share/doc/bowtie2/examples"
READS = f"""
zcat {EXAMPLES}/reference/lambda_virus.fa.gz >ref.fa
zcat {EXAMPLES}/reads/reads_1.fq.gz | head -n 400 >reads.fq
"""


@pytest.fixture(autouse=True)
def no_cluster(profiler):
    """Without a slurm.conf, even `sbatch --version` goes looking for a cluster."""
    conf = profiler.work / "slurm.conf"
    conf.write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    conf.chmod(0o644)
    profiler.environment["SLURM_CONF"] = str(conf)


def lacks(profiler, script, user=True, options=TRACE, **more):
    profile = profiler.measure("bash", "-ec", script, options=options, user=user, **more)
    return profile.get("enclave_lacks")


def python(code):
    return f"python3 - <<'END'\nimport array, ctypes, mmap, os, socket, subprocess\n{code}\nEND"


def needs(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


ORDINARY = {
    "coreutils": """seq 300000 | sort -r --parallel=2 -S 1M >a; cp a b; ln -sf a c; touch -d @5 b
        timeout 9 diff <(cat a) c; id; ls -l; df .; head -c 9 /dev/urandom /dev/zero >/dev/null
        rm -f p; mkfifo p; cat p & echo >p; wait; flock a true; env -i /bin/true; nice nproc
        timeout 0.3 tail -f a || true; time tar czf t.tgz a""",
    "awk and perl": """awk 'BEGIN { "date" | getline d; system("true") }'
        perl -e 'fork or exit; wait; print `true`, scalar getpwuid $<'""",
    "make and gcc": """echo 'int main(void) { return 0; }' >a.c; cp a.c b.c
        make -B -j2 a b LDFLAGS=-static; ./a""",
    "bowtie2": READS + "bowtie2-build -q ref.fa ref; bowtie2 -p 2 -x ref -U reads.fq -S out.sam",
    "bwa and samtools": READS
    + "bwa index ref.fa; bwa mem -t 2 ref.fa reads.fq | samtools sort -@ 2 -o a.bam\n"
    + "samtools index a.bam",
    "its own sockets": "rm -f own link\n"
    + python("""
for name in ("own", f"\\0teesched-test-{os.getpid()}"):
    server = socket.socket(socket.AF_UNIX); server.bind(name); server.listen()
    socket.socket(socket.AF_UNIX).connect(name)
    if name == "own":
        os.symlink("own", "link"); socket.socket(socket.AF_UNIX).connect(os.path.abspath("link"))
a, b = socket.socketpair(); a.sendmsg([b"x"])
server = socket.create_server(("127.0.0.1", 0)); socket.create_connection(server.getsockname())
socket.getaddrinfo("localhost", 80, flags=socket.AI_ADDRCONFIG); os.openpty()"""),
    "what fails natively": "chroot / true || true\n"
    + python('assert socket.socket(socket.AF_UNIX).connect_ex("absent")'),
    "mappings that no fork shares": python("""
shared = mmap.mmap(-1, 4096); subprocess.run(["true"]); shared.close()
file = open("f", "w+b"); file.truncate(9); kept = mmap.mmap(file.fileno(), 9)
os.fork() or os._exit(0)"""),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_programs_work(profiler, name):
    needs(*{"bowtie2", "bwa", "samtools"} & set(name.split()))
    assert lacks(profiler, ORDINARY[name]) == [], profiler.result.stderr
    assert "enclave" not in profiler.result.stderr


def test_numpy_works(profiler):
    """As whoever runs the tests, since others may be unable to reach the checkout."""
    code = "import numpy as n, os; a = n.ones((300, 300)); a @ a; os.system('true')"
    assert profiler.measure(sys.executable, "-c", code, options=TRACE)["enclave_lacks"] == []


def test_a_32_bit_program_is_found(profiler):
    source = ".globl _start\n_start: mov $1, %eax; xor %ebx, %ebx; int $0x80\n"
    build = ["cc", "-m32", "-nostdlib", "-static", "-xassembler", "-", "-o", profiler.work / "old"]
    subprocess.run(build, input=source, text=True, check=True)
    if profiler.execute(["sh", "-c", "./old"]).returncode:
        pytest.skip("this kernel runs no 32-bit programs")
    assert lacks(profiler, "./old") == [{"what": "32-bit", "program": "old"}]


@pytest.mark.parametrize(
    ("script", "what", "detail", "program"),
    [
        ("ulimit -t 99", "system-call", "setrlimit", "bash"),
        ("sleep 9 & kill -STOP $!; kill -KILL $!", "system-call", "kill", "bash"),
        ("pgrep bash", "process-list", None, "pgrep"),
        (
            python("socket.socketpair(type=socket.SOCK_DGRAM)"),
            "system-call",
            "socketpair",
            "python3",
        ),
        ("sbatch --version", "slurm", None, "sbatch"),
        ("ln -sf /usr/bin/srun alias; ./alias --version", "slurm", None, "alias"),
        ("mpirun --version", "mpi", None, "mpirun"),
        ("cp /bin/true up; chmod u+s up; ./up", "setuid", None, "up"),
        ("rm -f up; cp /bin/true up; chmod 2111 up; ./up", "setuid", None, "up"),
        ("strace -o /dev/null true || true", "ptrace", None, "strace"),
        ("ipcrm -q $(ipcmk -Q | tr -dc 0-9)", "system-v-ipc", None, "ipcmk"),
        ("ionice -c 3 true", "system-call", "ioprio_set", "ionice"),
        ("setarch -R true", "system-call", "personality", "setarch"),
        (python("os.memfd_create('x')"), "system-call", "memfd_create", "python3"),
        (
            python("import multiprocessing; multiprocessing.Pool(2).map(abs, [1])"),
            *("shared-memory", "/dev/shm", "python3"),
        ),
        (
            python("kept = mmap.mmap(-1, 9); os.fork() or os._exit(0)"),
            *("shared-memory", "mmap", "python3"),
        ),
        (
            python("a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [1])"),
            *("descriptor-passing", None, "python3"),
        ),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_lack_is_named_with_its_program(profiler, script, what, detail, program):
    needs(*{"mpirun", "strace"} & {program})
    expected = {"what": what, "program": program} | ({"detail": detail} if detail else {})
    assert expected in lacks(profiler, script)
    assert "this job cannot run in an enclave, which lacks" in profiler.result.stderr
    assert f"{program})" in profiler.result.stderr


def test_a_container_is_found(profiler):
    script = "unshare -rm sh -c 'mount -t tmpfs none .'"
    if profiler.execute(["sh", "-c", script]).returncode:
        pytest.skip("this user may make no namespaces")
    found = lacks(profiler, script, user=False)
    assert found[0] == {"what": "namespaces", "program": "unshare"}
    assert "mounts" in [lack["what"] for lack in found]


def test_another_device_is_found(profiler):
    if os.geteuid() != 0:
        pytest.skip("only root may make a device")
    # A name does not make a device ordinary. These are the numbers of /dev/kmsg.
    subprocess.run(["mknod", "-m", "600", profiler.work / "null", "c", "1", "11"], check=True)
    if profiler.execute(["sh", "-c", ": <null"]).returncode:
        pytest.skip("devices cannot be opened here")
    (found,) = lacks(profiler, ": <null", user=False)
    assert found == {"what": "device", "detail": "null", "program": "bash"}


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (socket.SOCK_STREAM, "connect('daemon')"),
        (socket.SOCK_DGRAM, "sendto(b'x', 'daemon')"),
        (socket.SOCK_DGRAM, "sendmsg([b'x'], [], 0, os.path.abspath('daemon'))"),
    ],
)
def test_a_socket_that_the_job_did_not_bind_is_the_nodes(profiler, kind, call):
    with socket.socket(socket.AF_UNIX, kind) as daemon:
        daemon.bind(str(profiler.work / "daemon"))
        (profiler.work / "daemon").chmod(0o777)
        if kind == socket.SOCK_STREAM:
            daemon.listen()
        found = lacks(profiler, python(f"socket.socket(socket.AF_UNIX, {int(kind)}).{call}"))
    assert found == [{"what": "node-socket", "detail": "daemon", "program": "python3"}]


def test_a_file_in_dev_shm_is_no_lack(profiler):
    assert lacks(profiler, "f=$(mktemp -p /dev/shm); echo >$f; rm $f") == []


@pytest.mark.parametrize(
    ("script", "shares"),
    [
        ("seq 99999 | sort --parallel=2 | tail -n1; x=$(seq 3); seq 3 | xargs true", False),
        ("for i in 1 2; do /bin/echo $i; done | sort", True),
        ("seq 3 | { head -c1; cat; }", True),
        ("seq 3 | while read -r x; do /bin/true; done", True),
    ],
)
def test_processes_that_share_an_end_of_a_pipe_are_found(profiler, script, shares):
    profile = profiler.measure("bash", "-ec", script, options=TRACE, user=True)
    assert (profile.get("shares_pipes", False), profile["enclave_lacks"]) == (shares, [])


def test_a_programs_name_is_made_harmless(profiler):
    script = """name=$'a b\\e[1m"'; cp /usr/bin/ionice "$name"; "./$name" -c 3 true"""
    assert lacks(profiler, script)[0]["program"] == "a?b??1m?"


@pytest.mark.parametrize(
    ("script", "more", "why"),
    [
        ("exit 3", {}, "the command exited with 3"),
        ("mv slurm.conf gone", {}, "a repeat exited with 1"),
        ("kill -KILL $$", {}, "the run was interrupted"),
        ("sh", {"input": "sbatch --version\n"}, "give the input in a file"),
        ("mv slurm.conf gone || { sleep 9; true; } & sleep 0.5", {}, "left bash running"),
        ("rm -f a; cp /bin/true a; chmod 111 a; ./a", {}, "a does not let a tracer look into it"),
    ],
)
def test_a_run_that_did_not_show_everything_proves_nothing(profiler, script, more, why):
    done = profiler.run("bash", "-c", script, options=TRACE, user=True, **more)
    assert "enclave_lacks" not in profiler.saved() and done.returncode != 0
    assert why in done.stderr.partition("whether the job works in an enclave")[2]


def test_a_lack_stands_though_the_run_then_failed(profiler):
    profiler.run("sh", "-c", "sbatch --version; exit 1", options=TRACE, user=True)
    assert profiler.saved()["enclave_lacks"] == [{"what": "slurm", "program": "sbatch"}]


def test_only_the_probe_knows(profiler):
    assert lacks(profiler, "sbatch --version", options=("-o", "out.json")) is None


MPI = [{"what": "mpi", "program": "mpirun"}]
SLURM = [{"what": "slurm", "program": "srun"}]


def sample(profiler, name, found, cpu_s=1e-6):
    profile = {"format": 1, "cpu_s": cpu_s, "enclave_lacks": found}
    (profiler.work / name).write_text(json.dumps(profile))
    return name


def test_a_smaller_sample_hands_on_its_lacks_but_not_that_it_works(profiler):
    def beside(found, options):
        smaller = ("--smaller", sample(profiler, "small.json", found))
        return lacks(profiler, "true", options=(*options, *smaller))

    assert beside(MPI, TRACE) == beside(MPI, TRACE[:2]) == MPI
    assert (beside([], TRACE[:2]), beside(None, TRACE)) == (None, [])


@pytest.mark.parametrize(
    ("first", "second", "cpu_s", "merged"),
    [
        ([], MPI, 1, MPI),
        (MPI, [], 1, MPI),
        (SLURM, MPI + SLURM, 1, SLURM + MPI),
        (None, [], 1, []),
        ([], None, 50, None),
        (None, None, 1, None),
    ],
)
def test_an_import_keeps_every_lack(profiler, first, second, cpu_s, merged):
    files = sample(profiler, "a.json", first, 1), sample(profiler, "b.json", second, cpu_s)
    profile = profiler.measure(options=("-o", "out.json", "--import", *files))
    assert profile.get("enclave_lacks") == merged
