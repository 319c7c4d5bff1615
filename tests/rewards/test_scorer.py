import asyncio
import time

import pytest

from fake import EOS
from rollyard import InputError, Yard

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
