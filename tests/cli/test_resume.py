"""Whatever stops a run, `--resume` ends with each sample once, and the same samples as a run that never stopped."""

import asyncio
import json
import resource
import signal
import time

import pytest

from fake import rows
from rollyard.store.output import read_records


@pytest.fixture
def job(fake, tmp_path):
    """A replica that holds each request after 5 tokens once 20 have come, until `job.release()`."""

    async def hold(call):
        while job.holding and len(call.sent) == 5 and call in job.replica.calls[20:]:
            await asyncio.sleep(0.01)

    def script(call):
        whole = [10 + (call.context[0] * 7 + at) % 200 for at in range(12)]
        return whole[len(call.context) - 5 :]

    def job(*more, out="out.parquet"):
        return ["run", "in.jsonl", "--out", out, "--engine", job.replica.url, "-n", 2, "--concurrency", 8, *more]

    def until_held(process):
        while sum(len(call.sent) == 5 for call in job.replica.calls[20:]) < 8:
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)
        return process

    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(30)))
    job.replica, job.holding, job.until_held = fake(before=hold, script=script), True, until_held
    return job


def assert_complete(path):
    records = list(read_records(path))
    assert [(r.row, r.sample, r.error) for r in records] == [(row, i, None) for row in range(30) for i in range(2)]
    for record in records:
        assert record.array("response_ids").tolist() == [10 + ((10 + record.row) * 7 + at) % 200 for at in range(12)]
    assert sorted(file.name for file in path.parent.glob("out*")) == [path.name]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_goes_on_from_its_tokens(cli, job, tmp_path, stop):
    process = job.until_held(cli.start(*job()))
    process.send_signal(stop)
    stderr = process.communicate()[1]
    assert process.returncode == 1 and "20 finished samples" in stderr and "--resume" in stderr
    assert "Traceback" not in stderr and not (tmp_path / "out.parquet").exists()
    job.holding = False
    cli(*job("--resume"))
    assert_complete(tmp_path / "out.parquet")
    assert sum(len(call.sent) for call in job.replica.calls) <= 60 * 12 + 8


def test_a_killed_run_repeats_only_what_was_unfinished_with_the_same_seeds(cli, job, tmp_path):
    process = job.until_held(cli.start(*job(out="out.jsonl")))
    assert "another run is writing" in cli(*job("--resume", out="out.jsonl"), status=2)
    process.kill()
    process.communicate()
    with (tmp_path / "out.jsonl.journal").open("ab") as journal:
        journal.write(b"\x40\0\0\0\0\0\0\0torn frame")
    job.holding = False
    assert "--resume" in cli(*job(out="out.jsonl"), status=2)
    cli(*job("--resume", out="out.jsonl"))
    assert_complete(tmp_path / "out.jsonl")
    assert len(job.replica.calls) == 68 and len({call.seed for call in job.replica.calls}) == 60


@pytest.mark.parametrize("limit", [8_000, 35_000], ids=["in the journal", "in the output"])
def test_a_full_disk_loses_nothing(cli, job, tmp_path, limit):
    job.holding = False
    message = cli(
        *job(out="out.jsonl"), status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert "out.jsonl cannot be written" in message and "--resume" in message and not (tmp_path / "out.jsonl").exists()
    cli(*job("--resume", out="out.jsonl"))
    assert_complete(tmp_path / "out.jsonl")
    assert len(job.replica.calls) <= (68 if limit == 8_000 else 60)


def test_a_run_whose_pool_is_gone_can_be_finished_on_another(cli, job, fake, tmp_path):
    process = job.until_held(cli.start(*job("--pool-wait", 0.3)))
    job.replica.kill()
    assert "no replica has worked" in process.communicate()[1] and process.returncode == 1
    job.replica = fake(script=job.replica.script)
    cli(*job("--resume"))
    assert_complete(tmp_path / "out.parquet")
    assert sum(len(call.sent) for call in job.replica.calls) == 40 * 12 - 8 * 5


def test_an_agents_finished_turns_and_a_groups_reward_survive_too(cli, job, tmp_path):
    (tmp_path / "mine.py").write_text(
        "async def play(episode):\n    await episode.generate(max_tokens=3)\n    await episode.generate()\n"
        "def rank(completions):\n    return list(range(len(completions)))\n"
    )
    flags = ["--agent", "mine.py:play", "--reward", "mine.py:rank"]
    process = cli.start(*job(*flags))
    while not any(len(call.sent) == 5 for call in job.replica.calls[24:]):
        time.sleep(0.01)
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    process.communicate()
    job.holding = False
    cli(*job("--resume", *flags))
    assert_complete(tmp_path / "out.parquet")
    assert [record.reward for record in read_records(tmp_path / "out.parquet")] == [0, 1] * 30
    assert sum(len(call.context) == 5 for call in job.replica.calls) == 60


def test_changed_input_settings_or_model_are_refused_and_nothing_is_touched(cli, job, tmp_path):
    (reward := tmp_path / "r.py").write_text("def f(metadata): return 1")
    flags = ["--resume", "--reward", "r.py:f"]
    process = job.until_held(cli.start(*job(*flags)))
    process.kill()
    process.communicate()
    kept = (tmp_path / "out.parquet.journal").read_bytes()
    for change, message in (
        ("-n", "n was 2 and is now 3"),
        ("--max-tokens", "max_tokens"),
        ("--seed", "seed"),
        ("--limit", "limit"),
    ):
        assert message in cli(*job(*flags, change, 3), status=2)
    job.replica.model = "org/other"
    assert "the model was org/tiny" in cli(*job(*flags), status=2)
    reward.write_text("def f(metadata): return 2")
    (tmp_path / "in.jsonl").write_text(json.dumps(rows(1)[0]))
    assert "the input has changed; the reward's file has changed" in cli(*job(*flags), status=2)
    assert (tmp_path / "out.parquet.journal").read_bytes() == kept


def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_one(cli, job, tmp_path):
    job.holding, out = False, tmp_path / "out.parquet"
    cli(*job())
    first = out.read_bytes()
    assert "--overwrite" in cli(*job(), status=2)
    assert "60 from 30 prompts" in cli(*job("--resume")) and len(job.replica.calls) == 60
    cli(*job("--resume", "--top-p", 0.5), status=2)
    cli(*job("--overwrite", "--reward", "nope"), status=2)
    assert "is the input" in cli(*job("--overwrite", out="in.jsonl"), status=2)
    assert out.read_bytes() == first
    cli(*job("--overwrite"))
    assert out.read_bytes() != first
    assert_complete(out)
