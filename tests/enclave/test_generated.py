"""Seeded scripts of redirections, appends, pipes, subshells, renames, links and times."""

import random
import shlex

import pytest

SCRIPTS, BATCH = 500, 20
NAMES = ["a", "b", "c", "d/e"]
# Each way to print a line is another kind of process: the shell itself, a program, a static one.
PRINTERS = [
    "echo {}",
    "echo {}",
    "/bin/echo {}",
    "busybox echo {}",
    "awk 'BEGIN {{ print {} }}'",
    "perl -le 'print {}'",
]
READERS = ["head -n1", "head -c3", 'read -r x; echo "<$x>"', "cat", "dd bs=2 count=1 status=none"]
CHANGES = [
    "mv -f {0} {1}",
    "cp {0} {1}",
    "cp -p {0} {1}",
    "ln -f {0} {1}",
    "ln -sf {0} {1}",
    "ln -sfn d {0}",
    "rm -f {0}",
    "rm -rf {0}",
    "truncate -s {2} {0}",
    "touch -d @{2} {0}",
    "touch -h -d @{2} {0}",
    "touch -r {0} {1}",
    "chmod 4{3}{3} {0}",
    "sed -i s/1/one/ {0}",
    "cat {0} >> log",
    ": > {0}",
]
QUESTIONS = [
    "[ -s {0} ]",
    "[ -e {0} ]",
    "[ -L {0} ]",
    "[ -w {0} ]",
    "[ {0} -ef {1} ]",
    "[ {0} -ot old ]",
    "stat -c '%s %h %a %F' {0}",
    "find . -type f ! -newer old | sort",
]


def output(rng, depth, is_piped=False):
    """Commands that print to whatever they are given. Before a pipe they leave files alone, or they
    would race with the other end even natively."""
    kind = rng.randrange(6 if depth else 1)
    if kind < 2:
        return rng.choice(PRINTERS).format(rng.randrange(1000))
    is_piped |= kind == 5
    inner = [
        output(rng, depth - 1, is_piped) if is_piped or rng.random() < 0.8 else step(rng, 0)
        for _ in range(2)
    ]
    joined = "; ".join(inner)
    forms = [f"{{ {joined}; }}", f"( {joined} )", f"bash -c {shlex.quote(joined)}"]
    return [*forms, f"{{ {joined}; }} | {rng.choice(['cat', 'tac', 'sort'])}"][kind - 2]


def step(rng, depth=2):
    values = [*rng.sample(NAMES, 2), rng.randrange(20), rng.choice("046")]
    name, fd = values[0], rng.choice("34")
    match rng.randrange(9):
        case 0 | 1 | 2:
            return f"{output(rng, depth)} {rng.choice(['>', '>>', '>>', '1<>'])} {name}"
        case 3:
            return f"{{ {rng.choice(READERS)}; {rng.choice(READERS)}; }} < {name}"
        case 4:
            return f"exec {fd}{rng.choice(['>', '>>', '<>'])} {name}"
        case 5:
            return f"{output(rng, depth and 1)} >&{fd}"
        case 6 | 7:
            return rng.choice(CHANGES).format(*values)
        case _:
            return rng.choice(QUESTIONS).format(*values)


def script(seed):
    rng = random.Random(seed)
    return "".join(f"{step(rng)}; echo $?\n" for _ in range(rng.randrange(4, 9)))


FIRSTS = range(0, SCRIPTS, BATCH)
SLOW_FIRSTS = [pytest.param(first, marks=pytest.mark.slow) for first in FIRSTS[5:]]


@pytest.mark.parametrize("first", [*FIRSTS[:5], *SLOW_FIRSTS])
def test_scripts_leave_the_same_output_and_files(enclave, first):
    seeds = range(first, first + BATCH)
    for seed in seeds:
        (enclave.data / f"{seed}.sh").write_text(f"exec 3>> a 4<> b\n{script(seed)}")
    prepare = f"""for n in {" ".join(map(str, seeds))}; do
        mkdir -p $n/d; seq 5 > $n/a; seq 11 14 > $n/b; touch -d @10 $n/old
    done"""
    run_all = f"for n in *; do (cd $n; . {enclave.data}/$n.sh) > $n.out 2>&1; done"
    native, inside = enclave.both(run_all, prepare)
    assert inside == native
    assert all(native[f"{seed}.out"][-1] for seed in seeds)
