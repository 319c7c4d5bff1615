"""The manual's examples run, with a tiny model and scripted replicas in place of those that they name."""

import asyncio
import inspect
import json
import re
import shlex
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import rollyard
from rollyard.cli import app
from rollyard.schedule import Policy
from serving import address, samples_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A command with one of these has only its flags checked, and Python with one is only compiled. Other suites run such.
NEEDS = {
    "--backend vllm": "vLLM",
    'backend="vllm"': "vLLM",
    "bench executors": "vLLM",
    "--picker": "Envoy",
    "prefill=": "a KV connector",
    "integrations.trl": "TRL",
    "integrations.open_instruct": "open-instruct",
    "SharedYard": "a process group",
    "--engine URL": "engines",
    "traces.jsonl": "a trace",
    "rollyard bench": "a minute; tests/bench runs each kind",
    "rollyard plan": "a minute; tests/bench runs each kind",
}
ROWS = [{"question": f"What is {row} + 1?", "answer": str(row + 1)} for row in range(17)]


def blocks(language):
    found = [(page.name, re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)) for page in PAGES]
    return [pytest.param(text, id=f"{name}-{index}") for name, texts in found for index, text in enumerate(texts)]


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("rollyard ")]


@pytest.fixture
def world(tmp_path, monkeypatch, model, trainable):
    """Returns what puts the stand-ins into an example."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), "prompts.parquet")
    pool = [trainable(model=model, step_s=0, length=4, load_s=0) for _ in range(2)]
    names = {f"http://gpu{number}:8000": replica.url for number, replica in enumerate(pool, 1)}
    names |= dict.fromkeys(["Qwen/Qwen3-4B", "HuggingFaceTB/SmolLM2-135M-Instruct"], model)
    return lambda text: re.sub("|".join(names), lambda found: names[found[0]], text)


@pytest.mark.parametrize("block", blocks("sh"))
def test_a_command(block, world):
    if block.startswith("rollyard report"):
        for name in ("out", "before", "after"):
            shutil.copy(ROOT / "tests" / "fixtures" / "output-2.parquet", f"{name}.parquet")
    for line in commands(block):
        _, name, *words = shlex.split(world(line), comments=True)
        typer.main.get_command(app).commands[name].make_context(name, list(words))
        if name != "serve" and not any(need in line for need in NEEDS):
            handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
            result = CliRunner().invoke(app, [name, *words], catch_exceptions=False)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            assert result.exit_code == 0, result.output


@pytest.mark.parametrize("block", blocks("python"))
def test_a_program(block, world, model, weights):
    code = compile(world(block), "example", "exec")
    if any(need in block for need in NEEDS) or "127.0.0.1:8080" in block:
        return
    urls, trained = [world(f"http://gpu{number}:8000") for number in (1, 2)], []
    given = {
        "rollyard": rollyard,
        "urls": urls,
        "name": model,
        "prompts": ROWS,
        "model": weights(1),
        "saved_version": 1,
    }
    given |= {"score": lambda text: len(trained), "train": trained.append}
    if "load_state_dict" in block:
        with rollyard.Yard(urls, model=model) as yard:
            next(stream := yard.stream(ROWS, n=8, groups_per_batch=16))
            exec(code, scope := given | {"yard": yard, "state": stream.state_dict()})
            assert [len(batch) for batch in scope["stream"]] == [8]
        return
    exec(code, scope := dict(given))
    assert len(trained) == 2 * ("train(" in block)
    for name in re.findall(r"^(?:async def|def|class) (\w+)", block, re.M):
        made, settings = scope[name], {"sampling": rollyard.Sampling(max_tokens=8)}
        is_policy = inspect.isclass(made) and issubclass(made, Policy)
        role = "agent" if asyncio.iscoroutinefunction(made) else "tools" if made.__doc__ else "reward"
        with rollyard.Yard(urls, model=model, scheduler=made() if is_policy else "rollyard") as yard:
            (sample,) = yard.generate(ROWS[:1], **settings | ({} if is_policy else {role: made}))
        assert sample.error is None and sample.generated_tokens


def test_the_gateways_example(world, cli, tmp_path):
    command, program = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs" / "gateway.md").read_text(), re.M | re.S)
    process = cli.start(*shlex.split(world(command).replace("--port 8080", "--port 0"))[1:])
    try:
        exec(program.replace("http://127.0.0.1:8080", address(process)), {})
    finally:
        process.terminate()
        process.communicate()
    assert [(s.reward, s.metadata["group"]) for s in samples_in(tmp_path / "episodes.parquet").values()] == [
        (1, "task-7")
    ]


@pytest.mark.parametrize("block", blocks("json"))
def test_a_row(block, world, model):
    with rollyard.Yard([world("http://gpu1:8000")], model=model) as yard:
        assert [sample.error for sample in yard.generate([json.loads(block)])] == [None, None]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
            anchor
        )
