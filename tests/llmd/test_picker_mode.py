import json
import logging

import pytest
import yaml

from fake import assert_exact, rows
from picking import listed
from rollyard import InputError, Sampling, SetupError, Yard
from rollyard.llmd import session
from splitting import long_rows, split_calls
from trainable import versions_of, wait_until


def check(batch):
    for sample in batch:
        assert sample.error is None, sample.error
        assert_exact(sample.segments[0])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_requests_go_where_the_picker_says_and_it_hears_how_they_ended(fake, picker, kind):
    first, last = fake(kind, context=50_000), fake(kind, context=50_000)
    with Yard([first.url, last.url.replace("127.0.0.1", "localhost")], scheduler=picker.setting()) as yard:
        check(yard.generate([*rows(3), [11] * 40_000], n=4))
    assert (len(first.calls), len(last.calls)) == (0, 16) and not picker.in_flight
    assert sorted(body["token_ids"] for body in picker.asked) == sorted(call.context for call in last.calls)
    assert [(status, usage["completion_tokens"]) for status, usage in picker.reports] == [(200, 12)] * 16
    labels = {"model": "org/tiny", "llm-d.ai/engine-type": kind}
    entry = {"name": "replica-1", "address": "127.0.0.1", "port": str(last.port), "labels": labels}
    assert yaml.safe_load(picker.endpoints.read_text())["endpoints"][1] == entry


def test_the_endpoints_file_follows_the_pool(fake, picker):
    first, last = fake(), fake(step_s=0.005)

    async def die(call):
        if len(call.sent) == 4:
            await last.die()

    last.before = die
    with Yard([first.url, last.url], scheduler=picker.setting()) as yard:
        check(yard.generate(rows(4)))
        assert listed(picker.endpoints) == [f"127.0.0.1:{first.port}"] and 502 in dict(picker.reports)
        last.start()
        wait_until(lambda: len(listed(picker.endpoints)) == 2)


FAULTS = {
    "nothing": "has answered nothing for 0.5 s",
    503: "answered 503: no pods",
    "127.0.0.1:1": "not a replica of ours",
    "down": "cannot be reached",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_picker_that_fails_is_logged_once_and_asked_again_later(fake, picker, fault, caplog, monkeypatch):
    monkeypatch.setattr(session, "BACKOFF_S", 0.3)
    caplog.set_level(logging.INFO, "rollyard")
    with Yard([fake().url, fake().url], scheduler=picker.setting("timeout_s=0.5")) as yard:
        picker.close() if fault == "down" else setattr(picker, "answer", fault)
        check(yard.generate(rows(8), n=2))
        (warning,) = caplog.messages
        assert FAULTS[fault] in warning and "own scheduler takes over" in warning
        picker.start() if fault == "down" else setattr(picker, "answer", None)
        wait_until(lambda: check(yard.generate(rows(1))) or "is back" in caplog.text)


@pytest.mark.parametrize("fault", FAULTS)
def test_with_fallback_error_nothing_is_sent_without_the_picker(fake, picker, fault):
    with Yard([(replica := fake()).url], scheduler=picker.setting("timeout_s=0.5&fallback=error")) as yard:
        picker.close() if fault == "down" else setattr(picker, "answer", fault)
        batch = yard.generate(rows(3))
    assert all(FAULTS[fault] in sample.error and sample.reward is None for sample in batch) and not replica.calls


def test_a_run_that_lost_its_picker_resumes(cli, fake, picker, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows(3))))
    words = ["run", "in.jsonl", "--engine", fake().url, "--out", "out.jsonl", "--resume"]
    words += ["--scheduler", picker.setting("timeout_s=0.3&fallback=error")]
    picker.answer = 429
    assert "answered 429" in cli(*words, status=1)
    picker.answer = None
    cli(*words)
    assert len(picker.reports) == 3


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_pickers_prefill_replica_is_used(exchange, picker, kind):
    pool = [exchange.replica(kind, role) for role in ("prefill", "prefill", "decode")]
    with Yard([replica.name for replica in pool], scheduler=picker.setting()) as yard:
        check(yard.generate(long_rows(3, 20)))
        assert [len(split_calls(replica)) for replica in pool] == [0, 3, 3]
        check(yard.generate(rows(2)))
        assert len(split_calls(pool[2])) == (3 if kind == "vllm" else 5), "SGLang's decoders compute no prompt"
        pool[1].kill()
        check(yard.generate(long_rows(3, 30)))


def test_a_stream_that_runs_ahead_keeps_its_picker_and_its_versions(trainable, picker, weights):
    pool = [trainable(length=40), trainable(length=40)]
    with Yard([replica.url for replica in pool], scheduler=picker.setting()) as yard:
        stream = yard.stream(rows(8), n=2, sampling=Sampling(max_tokens=40), groups_per_batch=2, max_staleness=1)
        for step, batch in enumerate(stream):
            assert all(min(versions_of(sample)) >= step - 1 for sample in batch)
            yard.update_weights(weights(step + 1))
    assert not pool[0].calls and pool[0].held == 4 and len(picker.reports) == 16


def test_what_cannot_work_is_refused(fake, model, tmp_path):
    for setting in (
        "llmd-picker://host",
        "llmd-picker://host:1?time=3",
        "llmd-serving://h:1?timeout_s=0",
        "llmd-picker",
    ):
        with pytest.raises(InputError, match="HOST:PORT"):
            Yard(["http://127.0.0.1:1"], scheduler=setting)
    with pytest.raises(SetupError, match="only choose among servers"):
        Yard(model=model, scheduler="llmd-serving://127.0.0.1:1")
    with pytest.raises(SetupError, match=r"endpoints file .* cannot be written"):
        Yard([fake().url], scheduler=f"llmd-serving://127.0.0.1:1?endpoints={tmp_path}")
