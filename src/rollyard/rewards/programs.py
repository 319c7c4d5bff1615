"""The `code` reward runs the response's program against test cases, in a sandbox."""

import asyncio
import contextlib
import functools
import json
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rollyard.errors import InputError
from rollyard.rewards.extract import after_thinking

SPARE_OUTPUT_BYTES = 1 << 20  # a program may print this much, and twice the expected output
_CALL_TEMPLATE = """
import json as _json
_function = globals().get({name!r}) or getattr(Solution(), {name!r})
_result = _function(*_json.loads({arguments!r}))
print("\\n{marker}" + _json.dumps(_result))
"""


class _TestCase(NamedTuple):
    accepts: Callable[[str], bool]  # given the program's stdout
    test_code: str = ""  # appended to the program
    stdin: str = ""
    expected_bytes: int = 0


def code(text: str, answer: Any) -> dict[str, Any]:
    """Return a score of 1 if the last Python block passes every test case, in the local sandbox."""
    checker = CodeChecker("local")
    checker.check(answer)
    with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop
        return thread.submit(asyncio.run, checker.call({"text": text, "answer": answer})).result()


class CodeChecker:
    """This class computes the `code` reward. A program that hits a limit scores 0; a failed sandbox is an error."""

    def __init__(self, sandbox: str) -> None:
        from rollyard.process.limits import CallLimiter
        from rollyard.sandbox import Program, make_sandbox

        self._sandbox = make_sandbox(sandbox)
        self._limiter = CallLimiter(self._sandbox.concurrency, None, Program("").seconds + self._sandbox.overhead_s)

    def check(self, answer: Any) -> None:
        _read_cases(answer, marker="")
        self._sandbox.check("python")

    async def call(self, keywords: dict[str, Any]) -> dict[str, Any]:
        from rollyard.sandbox.base import Program, code_blocks

        text = after_thinking(keywords["text"])
        cases = _read_cases(keywords["answer"], marker=secrets.token_hex(8))
        blocks = [block for language, block in code_blocks(text) if language.lower() in ("", "py", "python", "python3")]
        for passed, case in enumerate(cases):
            source = f"{blocks[-1] if blocks else text}\n{case.test_code}"
            program = Program(source, case.stdin, output_bytes=SPARE_OUTPUT_BYTES + 2 * case.expected_bytes)
            run = await self._limiter.run(functools.partial(self._sandbox.run, program))
            if run.stopped or run.status or not case.accepts(run.stdout):
                failure = run.stopped or ("error" if run.status else "wrong")
                return {"score": 0.0, "passed": passed, "cases": len(cases), "failure": failure}
        return {"score": 1.0, "passed": len(cases), "cases": len(cases)}

    async def close(self) -> None:
        await self._limiter.drain()
        await self._sandbox.close()


def _read_cases(answer: Any, marker: str) -> list[_TestCase]:
    """Read the test cases. Test code ends by printing `marker`, so that a program cannot pass by exiting early."""
    with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
        if cases := list(_iter_cases(_maybe_json(answer), marker)):
            return cases
    raise InputError(
        "its answer holds no test cases: give {inputs, outputs}, a list of {input, output}, or assert statements"
    )


def _iter_cases(tests: Any, marker: str) -> Iterator[_TestCase]:
    if isinstance(tests, dict) and tests.get("assert_case"):
        tests = tests["assert_case"]
    if isinstance(tests, dict):
        name = tests.get("fn_name")
        for given, expected in zip(tests["inputs"], tests["outputs"], strict=True):
            yield _function_case(name, given, expected, marker) if name else _stdio_case(given, expected)
        return
    for test in [tests] if isinstance(tests, str) else tests:
        if isinstance(test, dict):
            yield _stdio_case(test["input"], test["output"])
        elif "assert" in test or "check(" in test:
            yield _TestCase(lambda stdout: marker in stdout, test_code=f"{test}\nprint({marker!r})")
        else:
            raise ValueError


def _stdio_case(given: Any, expected: Any) -> _TestCase:
    stdin, output = ("\n".join(map(str, part)) if isinstance(part, list) else str(part) for part in (given, expected))

    def words(text: str) -> list[list[str]]:
        return [line.split() for line in text.strip().splitlines()]

    return _TestCase(lambda stdout: words(stdout) == words(output), stdin=stdin, expected_bytes=len(output))


def _function_case(name: str, given: Any, expected: Any, marker: str) -> _TestCase:
    if isinstance(given, str):  # LiveCodeBench gives lines of JSON
        arguments, correct = [json.loads(line) for line in given.splitlines()], [expected, _maybe_json(expected)]
    else:  # APPS gives a list of arguments, and often a list around the result
        arguments, correct = given, [expected, *(expected if isinstance(expected, list) and len(expected) == 1 else ())]
    return _TestCase(
        lambda stdout: marker in stdout and _maybe_json(stdout.rpartition(marker)[2]) in correct,
        test_code=_CALL_TEMPLATE.format(name=name, arguments=json.dumps(arguments), marker=marker),
        expected_bytes=len(json.dumps(expected)),
    )


def _maybe_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
