"""Signals to a process group whose members fork. Linux sends each to all of them at one moment."""

import os
import random
import signal
import threading
import time

ROUNDS = 8
BOTH = {signal.SIGUSR1, signal.SIGRTMIN}
delays = random.Random(1)


def child(function):
    if pid := os.fork():
        return pid
    os._exit(function() or 0)


def result(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def waiting_signals():
    """Takes them, and returns how many there were."""
    count = 0
    while waiting := signal.sigpending() & BOTH:
        signal.sigwait(waiting)
        count += 1
    return count


def survivors(number, is_sent_twice=False):
    """Ends a group that keeps growing. A member that lives to see the gate open writes a byte."""
    (gate, opener), (heard, told), (is_ready, ready) = os.pipe(), os.pipe(), os.pipe()

    def wait_at_gate():
        os.read(gate, 1)
        os.write(told, b"x")

    def grow():
        child(wait_at_gate)
        os.write(ready, b"x")
        for _ in range(100):
            child(wait_at_gate)

    def lead():
        os.setpgid(0, 0)
        os.close(opener)
        child(grow)
        grow()

    leader = child(lead)
    os.close(told)
    for _ in range(2):
        os.read(is_ready, 1)
    time.sleep(delays.uniform(0, 0.008))
    if is_sent_twice:
        os.kill(leader, number)
    os.killpg(leader, number)
    result(leader)
    os.close(opener)
    with os.fdopen(heard, "rb") as stream:
        found = len(stream.read())
    for fd in gate, is_ready, ready:
        os.close(fd)
    return found


def terminated():
    return survivors(signal.SIGTERM)


def terminated_as_timeout_does():
    return survivors(signal.SIGTERM, is_sent_twice=True)


def killed():
    return survivors(signal.SIGKILL)


def signal_own_group():
    for number in BOTH:
        os.killpg(0, number)


def result_after(action, function=waiting_signals):
    """What a child's function gives once its parent has done something to it."""
    gate, opener = os.pipe()
    pid = child(lambda: os.read(gate, 1) and function())
    action(pid)
    os.write(opener, b"x")
    for fd in gate, opener:
        os.close(fd)
    return result(pid)


def sent_before_the_fork():
    signal_own_group()
    return result(child(waiting_signals))


def sent_after_the_fork():
    return result_after(lambda _: signal_own_group())


def sent_after_the_child_was_moved():
    """The old group's signals reach neither that child nor the children that it then has."""
    old = os.getpgrp()

    def move(pid):
        os.setpgid(pid, pid)
        signal_own_group()

    def count():
        return waiting_signals() + result_after(lambda _: [os.killpg(old, n) for n in BOTH])

    return result_after(move, count)


def hidden_from_other_threads():
    """How many children of a forking process have the signal for their first thread alone."""
    (gate, opener), (is_ready, ready) = os.pipe(), os.pipe()

    def compare_threads():
        os.read(gate, 1)
        seen = [signal.sigpending()]
        thread = threading.Thread(target=lambda: seen.append(signal.sigpending()))
        thread.start()
        thread.join()
        return seen[0] != seen[1]

    def grow():
        os.setpgid(0, 0)
        os.write(ready, b"x")
        children = []
        while not signal.sigpending() & BOTH and len(children) < 100:
            children.append(child(compare_threads))
        signal.sigwait(BOTH)
        os.write(opener, b"x" * len(children))
        return sum(map(result, children))

    leader = child(grow)
    os.read(is_ready, 1)
    time.sleep(delays.uniform(0, 0.008))
    os.killpg(leader, signal.SIGUSR1)
    found = result(leader)
    for fd in gate, opener, is_ready, ready:
        os.close(fd)
    return found


def main():
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, BOTH)
    for case in (
        terminated,
        terminated_as_timeout_does,
        killed,
        sent_before_the_fork,
        sent_after_the_fork,
        sent_after_the_child_was_moved,
        hidden_from_other_threads,
    ):
        seen = set()
        for _ in range(ROUNDS):
            seen.add(case())
            waiting_signals()
        print(case.__name__, *sorted(seen), flush=True)


raise SystemExit(result(child(main)))
