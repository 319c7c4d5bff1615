"""The `code` reward: the response's program against test cases, in a sandbox."""

import asyncio
import json
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from rollyard.errors import InputError
from rollyard.rewards.extract import after_thinking

if TYPE_CHECKING:
    from rollyard.sandbox import Program, Run

OUTPUT_BYTES = 1 << 20  # beyond twice what is expected
_CALL = """
import json as _json
_function = globals().get({name!r}) or getattr(Solution(), {name!r})
_result = _function(*_json.loads({arguments!r}))
print("\\n{mark}" + _json.dumps(_result))
"""
Case = tuple[str, str, Callable[[str], bool], int]  # code to add, stdin, a test of stdout, and its expected size


def code(text: str, answer: Any) -> dict[str, Any]:
    """A score of 1 if the last Python block passes every test case, in the local sandbox."""
    judge = Judge("local")
    judge.check(answer)
    with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop
        return thread.submit(asyncio.run, judge.call({"text": text, "answer": answer})).result()


class Judge:
    """Each case has a deadline. Code that runs out of time or memory is wrong; a sandbox that fails is an error."""

    def __init__(self, sandbox: str) -> None:
        from rollyard.process.limits import CallLimiter
        from rollyard.sandbox import Program, make_sandbox

        self._sandbox = make_sandbox(sandbox)
        self._gate = CallLimiter(self._sandbox.concurrency, None, Program("").seconds + self._sandbox.slack_s)

    def check(self, answer: Any) -> None:
        cases(answer, "")
        self._sandbox.check("python")

    async def call(self, keywords: dict[str, Any]) -> dict[str, Any]:
        from rollyard.sandbox import Program
        from rollyard.sandbox.base import fenced_code

        text, tests = after_thinking(keywords["text"]), cases(keywords["answer"], secrets.token_hex(8))
        blocks = [block for language, block in fenced_code(text) if language.lower() in ("", "py", "python", "python3")]
        for passed, (more, stdin, is_right, size) in enumerate(tests):
            source = f"{blocks[-1] if blocks else text}\n{more}"
            run = await self._run(Program(source, stdin, output_bytes=OUTPUT_BYTES + 2 * size))
            if run.stopped or run.status or not is_right(run.stdout):
                failure = run.stopped or ("error" if run.status else "wrong")
                return {"score": 0.0, "passed": passed, "cases": len(tests), "failure": failure}
        return {"score": 1.0, "passed": len(tests), "cases": len(tests)}

    async def _run(self, program: "Program") -> "Run":
        return await self._gate.run(lambda: self._sandbox.run(program))

    async def close(self) -> None:
        await self._gate.drain()
        await self._sandbox.close()


def cases(answer: Any, mark: str) -> list[Case]:
    """A test that is code ends by printing `mark`, so a program cannot pass by exiting first."""
    try:
        found = list(_cases(_parsed(answer), mark))
    except (TypeError, ValueError, KeyError, AttributeError):
        found = []
    if not found:
        raise InputError(
            "its answer holds no test cases: give {inputs, outputs}, a list of {input, output}, or assert statements"
        )
    return found


def _cases(tests: Any, mark: str) -> Iterator[Case]:
    if isinstance(tests, dict) and tests.get("assert_case"):
        tests = tests["assert_case"]
    if isinstance(tests, dict):
        for given, wanted in zip(tests["inputs"], tests["outputs"], strict=True):
            yield _called(tests["fn_name"], given, wanted, mark) if tests.get("fn_name") else _piped(given, wanted)
        return
    for test in [tests] if isinstance(tests, str) else tests:
        if isinstance(test, dict):
            yield _piped(test["input"], test["output"])
        elif "assert" in test or "check(" in test:
            yield f"{test}\nprint({mark!r})", "", lambda stdout: mark in stdout, 0
        else:
            raise ValueError


def _piped(given: Any, wanted: Any) -> Case:
    stdin, expected = (
        "\n".join(map(str, value)) if isinstance(value, list) else str(value) for value in (given, wanted)
    )

    def words(text: str) -> list[list[str]]:
        return [line.split() for line in text.strip().splitlines()]

    return "", stdin, lambda stdout: words(stdout) == words(expected), len(expected)


def _called(name: str, given: Any, wanted: Any, mark: str) -> Case:
    """APPS gives a list of arguments, and often a list around the result; LiveCodeBench gives lines of JSON."""
    arguments = [json.loads(line) for line in given.splitlines()] if isinstance(given, str) else given
    right = [wanted, _parsed(wanted)] if isinstance(given, str) else [wanted]
    right += wanted if isinstance(wanted, list) and len(wanted) == 1 and not isinstance(given, str) else []
    program = _CALL.format(name=name, arguments=json.dumps(arguments), mark=mark)
    return program, "", lambda out: mark in out and _parsed(out.rpartition(mark)[2]) in right, len(json.dumps(wanted))


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
