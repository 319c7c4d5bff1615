"""The local sandbox, on real bubblewrap."""

import asyncio
import json
import os
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

import families
from rollyard import InputError, SetupError, rewards
from rollyard.sandbox import Program, make_sandbox
from rollyard.tools import Code

pytestmark = pytest.mark.usefixtures("bubblewrap")


def marked(mark):
    """Processes anywhere that have given themselves this name."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            found += [path] * (f"({mark}) " in (stat := path.read_text()) and f"({mark}) Z" not in stat)
        except OSError:
            continue
    return found


def naming(mark):
    return f"import ctypes, os, time\nctypes.CDLL(None).prctl(15, b'{mark}', 0, 0, 0)\n"


@pytest.fixture
def mark():
    yield (name := uuid.uuid4().hex[:12])
    assert not marked(name)


async def run(code, kind="local", **limits):
    return await make_sandbox(kind).run(Program(code, **limits))


@pytest.mark.parametrize("kind", ["local", "none"])
async def test_code_gets_its_input_its_packages_and_a_folder_of_its_own(kind, monkeypatch):
    monkeypatch.setenv("A_SECRET", "x")
    code = (
        "import numpy, os, sys\nprint(numpy.sum([1, 2]), len(input()), os.path.exists('f'), 'A_SECRET' in os.environ)"
    )
    for _ in range(2):
        done = await run(code + "\nopen('f', 'w')\nsys.exit('bye')", kind, stdin="é" * 200_000)
        assert (done.stdout, done.stderr, done.status, done.stopped) == ("3 200000 False False\n", "bye\n", 1, None)
    assert (await run("echo $((2 + 3)) | cat", kind, language="bash")).stdout == "5\n"


# Each is bounded, so that a sandbox that failed to stop it would fail the test and spare the machine.
@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("end = time.time() + 60\nwhile time.time() < end: pass", "time"),
        ("os.close(1); os.close(2); time.sleep(60)", "time"),
        ("for _ in range(8): os.fork()\ntime.sleep(60)", "processes"),
        ("for _ in range(8):\n    if not os.fork(): os.setsid()\ntime.sleep(60)", "processes"),
        ("x = [b'x' * 10**6 for _ in range(230)]\ntime.sleep(60)", "memory"),
        ("for _ in range(3): os.fork()\nx = b'x' * 50_000_000\ntime.sleep(60)", "memory"),
        ("for _ in range(10**6): print('x' * 1000)", "output"),
        ("for _ in range(10**6): os.write(2, b'x' * 1000)", "output"),
    ],
)
async def test_code_that_runs_away_is_stopped_and_leaves_nothing(code, limit, mark):
    memory_mb = 1024 if limit == "processes" else 128  # 16 interpreters can fill the smaller first
    done = await run(naming(mark) + code, seconds=1 if limit == "time" else 30, memory_mb=memory_mb, processes=16)
    # For any user but root, the kernel may refuse a fork before it is noticed.
    assert done.stopped == limit or (limit == "processes" and "BlockingIOError" in done.stderr)
    assert len(done.stdout) + len(done.stderr) <= 1 << 16


async def test_one_huge_allocation_and_huge_files_are_refused():
    assert "MemoryError" in (await run("bytearray(10**9)", memory_mb=128)).stderr
    for folder in ("/tmp", "/dev/shm"):
        done = await run(f"for i in range(200): open(f'{folder}/{{i}}', 'wb').write(bytes(10**6))", memory_mb=128)
        assert "No space left" in done.stderr


async def test_no_file_of_the_host_and_no_server_on_its_loopback_can_be_reached(tmp_path):
    (secret := tmp_path / "secret").write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [f"open({str(secret)!r}).read()", f"open({__file__!r}).read()", "open('/made', 'w')"]
        attempts += [f"import socket; socket.create_connection({server.getsockname()}, 2)"]
        for attempt in attempts:
            assert "Error" in (await run(attempt)).stderr, attempt
        assert [(await run(attempts[index], "none")).status for index in (0, 3)] == [0, 0]


async def test_a_process_left_in_the_background_ends_with_the_program_or_a_cancellation(mark):
    done = await run(naming(mark) + "if not os.fork():\n    os.setsid()\n    time.sleep(60)\nprint('left')", seconds=50)
    assert (done.stdout, done.stopped, marked(mark)) == ("left\n", None, [])
    task = asyncio.create_task(run(naming(mark) + "os.fork()\ntime.sleep(60)", seconds=50))
    while len(marked(mark)) < 2:
        await asyncio.sleep(0.02)
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize("kind", ["local", "none"])
async def test_code_does_not_outlive_a_killed_run(mark, kind):
    program = f"Program({naming(mark) + 'time.sleep(60)'!r}, seconds=50)"
    script = f"from rollyard.sandbox import *; make_sandbox({kind!r}).run_blocking({program})"
    with subprocess.Popen([os.sys.executable, "-c", script]) as process:
        while not marked(mark):
            await asyncio.sleep(0.02)
        process.kill()
    async with asyncio.timeout(20):
        while marked(mark):
            await asyncio.sleep(0.02)


def test_the_model_is_told_what_its_code_did(act):
    programs = ["```python\nprint(6 * 7)\n```", "1 / 0", "while True: pass", "x = 1", "while True: print(1)", ""]
    turn = families.hermes([("code_interpreter", {"code": code}) for code in programs])
    (sample,) = act([turn, "ok"], tools=[Code(seconds=2, output_bytes=500)])
    results = [use.result for use in sample.tool_calls]
    wanted = ["42\n", "ZeroDivisionError", "limit on time", "printed nothing", "limit on output", "needs the argument"]
    assert all(part in result for part, result in zip(wanted, results, strict=True)), results
    assert (sample.error, sample.finish_reason) == (None, "tool_output")


def test_without_a_sandbox_code_is_refused_unless_the_user_opts_in(act, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    turns = [families.hermes([("code_interpreter", {"code": "print(2)"})]), "```\nx = 1\n```"]
    rows = [{"question": "?", "answer": ["assert x == 1"]}]
    for settings in ({"tools": [Code()]}, {"reward": "code"}):
        with pytest.raises(SetupError, match=r"bwrap is not on the PATH.*--sandbox none"):
            act(turns, rows, **settings)
        assert not act.engine.exchanges
    (sample,) = act(turns, rows, tools=[Code()], reward="code", sandbox="none")
    assert (sample.tool_calls[0].result, sample.reward) == ("2\n", 1)


DOUBLE = "```python\ndef double(x):\n    return 2 * x\n```"
PIPED = "Like so:\n```python\nprint(0)\n```\nNo:\n```python\nprint(2 * int(input()), '')\n```"


@pytest.mark.parametrize(
    ("text", "tests", "score"),
    [
        (PIPED, json.dumps({"inputs": ["2\n", ["5"]], "outputs": ["4\n", ["10"]]}), 1),
        (PIPED, [{"input": "2", "output": "4"}, {"input": "3", "output": "7"}], 0),
        (DOUBLE, ["assert double(2) == 4", "assert double('a') == 'aa'"], 1),
        (DOUBLE, "assert double(2) == 5", 0),
        (DOUBLE, {"fn_name": "double", "inputs": [[2], [[1]]], "outputs": [[4], [1, 1]]}, 1),
        (
            "class Solution:\n    def f(self, a, b): return a + b",
            {"fn_name": "f", "inputs": ["1\n2"], "outputs": ["3"]},
            1,
        ),
        ("import os; os._exit(0)", ["assert False"], 0),
        ("I cannot.", {"inputs": [""], "outputs": [""]}, 0),
    ],
)
def test_the_code_reward_runs_test_cases(text, tests, score):
    assert rewards.code(text=text, answer=tests)["score"] == score


def test_rows_choose_the_code_reward_and_one_without_test_cases_is_a_bad_row(act):
    rows = [
        {"question": "?", "answer": answer, "data_source": "code"} for answer in ("assert double(1) == 2", "42", [])
    ]
    good, *bad = act([DOUBLE], rows)
    assert (good.reward, good.reward_info) == (1, {"passed": 1, "cases": 1})
    assert all("no test cases" in sample.error for sample in bad)
    with pytest.raises(InputError, match="must be `local`"):
        act(["x"], sandbox="docker")
