"""Prints, for each way of reading CPU time, how many rounds of work it has counted."""

import mmap
import os
import resource
import signal
import threading
import time
from pathlib import Path

ROUND_S = 0.3
MIB = 1 << 20


def work(clock=time.process_time):
    end = clock() + ROUND_S
    while clock() < end:
        sum(range(20000))


def total(usage):
    return usage.ru_utime + usage.ru_stime


def from_stat(folder, first):
    fields = Path(folder, "stat").read_text().rsplit(") ", 1)[1].split()
    return (int(fields[first - 3]) + int(fields[first - 2])) / os.sysconf("SC_CLK_TCK")


def read_all():
    return {
        "process clock": time.process_time(),
        "thread clock": time.thread_time(),
        "self": total(resource.getrusage(resource.RUSAGE_SELF)),
        "thread": total(resource.getrusage(resource.RUSAGE_THREAD)),
        "children": total(resource.getrusage(resource.RUSAGE_CHILDREN)),
        "times": sum(os.times()[:2]),
        "children's times": sum(os.times()[2:4]),
        "stat": from_stat("/proc/self", 14),
        "thread's stat": from_stat(f"/proc/self/task/{threading.get_native_id()}", 14),
        "children's stat": from_stat(f"/proc/{os.getpid()}", 16),
    }


def rounds(seconds):
    """A fork adds a little, and a killed process may lose a little."""
    return int(seconds / ROUND_S + 0.4)


def start(function):
    if pid := os.fork():
        return pid
    function()
    os._exit(0)


def until_a_round():
    while time.process_time() < ROUND_S:
        sum(range(20000))


def sleep():
    time.sleep(ROUND_S)


def other_thread():
    worked, seen = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (work(time.thread_time), worked.set(), seen.wait()))
    thread.start()
    worked.wait()
    used = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    seen.set()
    thread.join()
    return rounds(used)


def child():
    pid = start(until_a_round)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    return rounds(total(os.wait4(pid, 0)[2]))


def grandchild():
    pid = start(lambda: (os.waitpid(start(until_a_round), 0), until_a_round()))
    os.waitid(os.P_PID, pid, os.WEXITED)


def killed_child():
    pid = start(lambda: (until_a_round(), os.kill(os.getpid(), signal.SIGKILL)))
    return rounds(total(os.wait4(pid, 0)[2]))


def peak_memory():
    small, large = (os.wait4(start(lambda n=n: b"x" * n), 0)[2] for n in (0, 100 * MIB))
    return round((large.ru_maxrss - small.ru_maxrss) * 1024 / (100 * MIB))


def resident_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    with mmap.mmap(-1, 100 * MIB, mmap.MAP_PRIVATE) as memory:
        for _ in range(25):
            memory.write(bytes(MIB))
        return round((resident() - before) / (25 * MIB))


print("memory", peak_memory(), resident_memory())
# Gramine cannot fork once a thread has reserved its heap.
for case in sleep, work, child, grandchild, killed_child, other_thread:
    before, result, after = read_all(), case(), read_all()
    counted = {way: rounds(after[way] - before[way]) for way in before}
    print(case.__name__, result, {way: count for way, count in counted.items() if count})
