import asyncio
import os
import threading
import time

import pytest

from fake import EOS
from rollyard import InputError, Yard
from rollyard.rewards.threads import is_self_contained

ASK = [{"role": "user", "content": "2+2?"}]
ROWS = [{"prompt": ASK, "answer": "4", "id": row} for row in range(4)]


@pytest.fixture
def score(fake, model, tokenizer):
    """The model always says "It is 4"."""
    replica = fake(model="tiny", script=lambda call: [*tokenizer.encode("It is 4"), EOS])
    with Yard([replica.url], model=model) as yard:
        yield lambda reward, rows=ROWS, **options: yard.generate(rows, reward=reward, **options).samples


def test_a_rows_data_source_chooses_the_reward(score, caplog):
    sources = [
        "openai/gsm8k",
        "DigitalLearningGmbH/MATH-lighteval",
        "searchR1_nq",
        "string_f1",
        "mine",
        ["gsm8k", "f1"],
    ]
    rows = [{"prompt": ASK, "data_source": source, "ground_truth": "4"} for source in sources]
    assert [(sample.reward, sample.error) for sample in score(None, rows)] == [
        (r, None) for r in (1, 1, 0, 0.5, None, 1.5)
    ]
    assert "'mine' matches no built-in reward" in caplog.text
    assert [sample.reward for sample in score("exact_match", rows)] == [0] * 6


def test_our_signature_gets_the_keywords_that_it_names(score):
    def reward(text, answer, messages, metadata, scale=2):
        return {"score": scale, "got": [text, answer, messages, metadata]}

    (sample,) = score(reward, ROWS[:1])
    said = {"role": "assistant", "content": "It is 4"}
    assert (sample.reward, sample.reward_info) == (2, {"got": ["It is 4", "4", [*ASK, said], {"answer": "4", "id": 0}]})


def test_verls_signature(score):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        return {"score": 1, "got": [data_source, solution_str, ground_truth, extra_info]}

    row = {"prompt": ASK, "data_source": "x", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 3}}
    assert score(compute_score, [row])[0].reward_info == {"got": ["x", "It is 4", "4", {"index": 3}]}


def test_trls_signature_is_called_once_for_each_group(score):
    calls = []

    async def rank(prompts, completions, completion_ids, id, **kwargs):
        calls.append((prompts, completions, len(completion_ids[0]), id, kwargs["answer"]))
        return [0.0, 1.0, None]

    samples = score(rank, [ROWS[0], ROWS[1] | {"prompt": "2+2="}], n=3)
    assert [(sample.reward, sample.error) for sample in samples] == [(0, None), (1, None), (None, None)] * 2
    assert sorted(calls, key=lambda call: call[3]) == [
        ([ASK] * 3, [[{"role": "assistant", "content": "It is 4"}]] * 3, 8, [0] * 3, ["4"] * 3),
        (["2+2="] * 3, ["It is 4"] * 3, 8, [1] * 3, ["4"] * 3),
    ]
    assert "a list of 3" in score(lambda completions: [1.0], ROWS[:1], n=3)[0].error


FAULTS = {
    "while True: pass": "timed out after 1 s",
    "9 ** 9 ** 9": "timed out after 1 s",
    "ctypes.string_at(0)": "crashed its process (SIGSEGV)",
    "os._exit(7)": "exit status 7",
    "sys.exit(1)": "SystemExit",
    "1 / 0": "ZeroDivisionError",
    "return 'high'": "not a finite number",
    "return float('nan')": "not a finite number",
    "return {'acc': 1}": "without 'score'",
}


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_reward_that_hangs_or_crashes_fails_only_its_sample(score, tmp_path, keyword):
    cases = "".join(f"    if metadata['id'] == {2 * row + 1}:\n        {code}\n" for row, code in enumerate(FAULTS))
    head = f"import ctypes, os, sys\n{keyword} reward(metadata):\n    print('noise')\n"
    (tmp_path / "r.py").write_text(f"{head}{cases}    return os.getpid()\n")
    rows = [ROWS[0] | {"id": row} for row in range(2 * len(FAULTS))]
    samples = score(f"{tmp_path}/r.py:reward", rows, reward_timeout_s=1)
    for good, bad, message in zip(samples[::2], samples[1::2], FAULTS.values(), strict=True):
        assert good.error is None and bad.reward is None and message in bad.error and bad.text == "It is 4"
        with pytest.raises(ProcessLookupError):
            os.kill(int(good.reward), 0)


def test_a_plain_function_is_isolated_too(score):
    samples = score(lambda metadata: os._exit(1) if metadata["id"] == 2 else 1.0)
    assert [sample.reward for sample in samples] == [1, 1, None, 1]


def test_a_closure_runs_here_and_is_stopped_if_it_spins(score):
    seen = []

    def reward(metadata):
        seen.append(metadata["id"])
        while metadata["id"] == 1:
            pass
        return 1

    samples = score(reward, reward_timeout_s=0.5)
    assert sorted(seen) == [0, 1, 2, 3] and [sample.reward for sample in samples] == [1, None, 1, 1]
    for thread in threading.enumerate():
        if thread.name == "rollyard-reward":
            thread.join(5)
            assert not thread.is_alive()


def test_a_scorer_that_fails_once_is_asked_again(score):
    attempts = []

    async def remote(metadata):
        attempts.append(metadata["id"])
        await asyncio.sleep(0)
        if metadata["id"] == 1 or attempts.count(0) == 1 > metadata["id"]:
            raise ConnectionError("503")
        return 0.75

    flaky, broken = score(remote, ROWS[:2])
    assert (flaky.reward, broken.reward) == (0.75, None) and "ConnectionError: 503" in broken.error


def test_rewards_run_beside_generation(fake):
    replica, scored_at = fake(step_s=0.005), []

    def reward(metadata):
        scored_at.append(len(replica.running))
        time.sleep(0.05)
        return 1

    rows = [{"prompt": [11], "sampling": {"max_tokens": size, "ignore_eos": True}} for size in (2, 200)]
    with Yard([replica.url]) as yard:
        yard.generate(rows, reward=reward)
    assert scored_at[0] == 1


@pytest.mark.parametrize(
    ("reward", "rows", "message"),
    [
        ("gsm9k", ROWS, "exact_match, f1, gsm8k, math"),
        ("nowhere.py:f", ROWS, "nowhere.py: no such file"),
        (lambda response: 1, ROWS, "needs 'response'"),
        ("gsm8k", [ASK], "--answer-column"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_any_work(score, reward, rows, message):
    with pytest.raises(InputError, match=message):
        score(reward, rows)


def test_only_a_function_that_reaches_nothing_changeable_is_moved():
    count, limit, notes = 0, 3, []

    def counts(text):
        nonlocal count
        count += 1

    def helper(text):
        return len(text) > limit and os.sep in text

    assert is_self_contained(lambda text: helper(text))
    stateful = [counts, lambda text: counts(text), lambda text: notes.append(text), lambda text: ROWS, notes.append]
    assert not any(map(is_self_contained, stateful))
