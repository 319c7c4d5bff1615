"""The first process in a local sandbox. It starts the program, and ends it if it takes too many processes or bytes.

A limit of the kernel's would be better, but that on processes does not hold for root, that on memory is for each
process alone, and control groups are seldom ours to make. This file runs as a script, and imports only what is quick.
"""

import ctypes
import marshal
import os
import resource
import select
import sys

POLL_S = 0.01
STOPPED = {"processes": 251, "memory": 252}  # its exit status
READY = b"\0"  # its first output, which tells a program that failed from a sandbox that did
_PR_SET_DUMPABLE = 4


def start(job: dict[str, object]) -> None:
    memory, processes = int(str(job["memory"])), int(str(job["processes"]))
    # The address space has some room, as libraries reserve far more than they use.
    limits = {resource.RLIMIT_AS: 2 * memory, resource.RLIMIT_FSIZE: memory // 8, resource.RLIMIT_CORE: 0}
    limits |= {resource.RLIMIT_NOFILE: 128} | ({resource.RLIMIT_NPROC: 2 * processes} if os.getppid() == 1 else {})
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
    os.nice(10)
    os.dup2(os.open(".stdin", os.O_RDONLY), 0)
    os.execv(str(job["interpreter"]), [str(job["interpreter"]), str(job["file"])])


def usage() -> tuple[int, int]:
    """The threads and the resident bytes of every other process in the sandbox, or without one, in our session."""
    me, threads, pages = os.getpid(), 0, 0
    for name in os.listdir("/proc"):
        if name.isdigit() and int(name) != me:
            try:
                with open(f"/proc/{name}/stat", "rb") as file:
                    fields = file.read().rpartition(b")")[2].split()
                if me == 1 or int(fields[3]) == me:
                    threads, pages = threads + int(fields[17]), pages + int(fields[21])
            except (OSError, IndexError):
                pass
    return threads, pages * resource.getpagesize()


def main() -> int:
    job = marshal.load(sys.stdin.buffer)
    for name, data in ((job["file"], job["code"]), (".stdin", job["stdin"])):
        with open(name, "wb") as file:
            file.write(data)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # so that the program cannot trace it
    if os.getpid() == 1:
        __import__("_signal").signal(2, 0)  # a first process gets only the signals that it has handlers for
    os.write(1, READY)
    if not (child := os.fork()):
        start(job)
    try:
        ended = [os.pidfd_open(child)]
    except (OSError, AttributeError):
        ended = []
    while True:
        if 0 in select.select([0, *ended], [], [], POLL_S)[0]:  # whoever started us has gone
            os.killpg(0, 9) if os.getpid() != 1 else os._exit(1)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child:
                status = os.waitstatus_to_exitcode(reaped[1])
                return 128 - status if status < 0 else 1 if status in STOPPED.values() else status
        threads, resident = usage()
        if threads > job["processes"] or resident > job["memory"]:
            return STOPPED["processes" if threads > job["processes"] else "memory"]


if __name__ == "__main__":
    os._exit(main())
