"""The standard tool loop, its limits, and who plays a row."""

import asyncio
import json

import pytest

import families
from fake import assert_exact
from rollyard import InputError, Sampling, Yard
from rollyard.tools import Function, ServiceError, ToolResult
from scripted import Scripted, ScriptedModel


def calls(*pairs):
    return families.hermes(pairs)


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


ADD = calls(("add", {"a": 1, "b": 2}))


def test_parallel_calls_run_together_and_answer_in_call_order(scripted_model):
    second_done = asyncio.Event()

    async def step(name: str):
        await second_done.wait() if name == "first" else second_done.set()
        return ToolResult(name.upper(), reward=len(name), info={"by": name})

    (sample,) = scripted_model([calls(("step", {"name": "first"}), ("step", {"name": "second"})), "Done"], tools=[step])
    (segment,) = sample.segments
    assert [m["role"] for m in segment.messages] == ["user", "assistant", "tool", "tool", "assistant"]
    tools = scripted_model.batch.groups[0].prompt.tools
    whole = scripted_model.tokenizer.apply_chat_template(
        segment.messages[:-1], tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert (
        scripted_model.engine.exchanges[1].context == scripted_model.encode(whole)
        and whole.count("<|im_start|>user") == 2
    )
    (row,) = scripted_model.batch.to_arrow().to_pylist()
    uses = json.loads(row["tool_calls"])
    assert [(u["turn"], u["arguments"], u["result"], u["reward"], u["info"]) for u in uses] == [
        (0, {"name": "first"}, "FIRST", 5, {"by": "first"}),
        (0, {"name": "second"}, "SECOND", 6, {"by": "second"}),
    ]
    assert all(0 <= use["seconds"] < 5 for use in uses) and json.loads(row["messages"]) == segment.messages
    assert [event["kind"] for event in row["events"]] == ["request", "tool", "tool", "request"]
    assert (sample.finish_reason, sample.reward, segment.turns) == ("stop", None, 2)
    assert_exact(segment)


def test_headers_and_tool_output_are_neither_trained_on_nor_counted(scripted_model):
    (sample,) = scripted_model([ADD, ADD, "3"], tools=[add])
    (segment,) = sample.segments
    sampled = [token for exchange in scripted_model.engine.exchanges for token in exchange.tokens]
    assert segment.response_ids[segment.response_mask == 1].tolist() == sampled
    assert sample.generated_tokens == len(sampled) < len(segment.response_ids) == len(segment.logprobs)
    assert (segment.logprobs != 0).tolist() == segment.response_mask.astype(bool).tolist()


def test_broken_calls_are_told_to_the_model_and_the_episode_is_scored(scripted_model):
    ran = []

    def divide(a: int, b: int):
        ran.append(b)
        return a / b

    odd = calls(("divide", [1]), ("divide", 2), ("divide", None), ("nope", {}), ("divide", {"a": "x", "c": 1}))
    turns = ['<tool_call>{"name": "divide", "arguments": {"a": 1', odd, calls(("divide", {"a": 1, "b": 0}))]
    turns += [calls(("divide", {"a": 8, "b": "2"})), "It is 4"]
    (sample,) = scripted_model(turns, [{"question": "8/2?", "answer": "4"}], tools=[divide], reward="gsm8k")
    assert (sample.error, sample.reward, ran) == (None, 1.0, [0, 2])
    assert [use.outcome for use in sample.tool_calls] == ["error"] * 7 + ["ok"]
    seen = scripted_model.text(scripted_model.engine.exchanges[-1].context)
    for why in ("not valid JSON", "must be a JSON object", "there are divide", "b: Field required", "ZeroDivision"):
        assert why in seen


@pytest.mark.parametrize("fault", [ConnectionRefusedError("down"), TimeoutError(), ServiceError("down"), "hang"])
def test_a_failing_service_is_an_error_and_never_a_low_reward(scripted_model, fault):
    async def flaky(episode):
        if episode.sample == 0:
            await asyncio.sleep(60) if fault == "hang" else None
            raise fault
        return "fine"

    bad, good = scripted_model(
        [calls(("flaky", {})), "x"], n=2, tools=[Function(flaky, timeout_s=0.3)], reward=lambda text: 0.0
    )
    assert (bad.reward, bad.finish_reason, bad.tool_calls[0].outcome) == (None, "error", "failed")
    assert bad.error.startswith("row 0: the tool flaky failed") and (good.error, good.reward) == (None, 0.0)


def test_the_turn_limit_shows_and_runs_no_call_that_could_not_be_read(scripted_model):
    (sample,) = scripted_model([ADD], tools=[add], max_turns=3, reward=lambda tool_calls: len(tool_calls))
    assert (sample.finish_reason, sample.segments[0].turns, sample.reward) == ("max_turns", 3, 2)
    assert sample.segments[0].response_mask[-1] == 1
    assert scripted_model([ADD, "3"], tools=[add], max_turns=2)[0].finish_reason == "stop"


@pytest.mark.parametrize("limit", [3, 60])
def test_tool_output_over_its_limit_keeps_both_ends_and_shows(scripted_model, limit):
    (sample,) = scripted_model(
        [calls(("talk", {})), "ok"], tools=[Function(lambda: f"A{'é' * 10**6}Z", name="talk")], max_tool_tokens=limit
    )
    (use,) = sample.tool_calls
    assert (sample.finish_reason, use.outcome, use.result[0] + use.result[-1]) == ("tool_output", "cut", "AZ")
    assert 0.8 * limit <= len(scripted_model.encode(use.result)) <= limit and use.result in sample.text
    assert scripted_model([ADD, "3"], tools=[add], max_tool_tokens=1)[0].finish_reason == "stop"


def test_a_result_that_fills_or_passes_the_budget_truncates_and_no_empty_request_is_sent(scripted_model):
    scripted_model([ADD, "3"], tools=[add])
    first, second = scripted_model.engine.exchanges
    full = len(second.context) - len(first.context)
    for budget in (full, full - 5, len(first.tokens), len(first.tokens) - 1):
        (sample,) = scripted_model([ADD, "3"], tools=[add], max_tokens=budget)
        assert (sample.error, sample.finish_reason, len(sample.segments[0].response_ids)) == (None, "length", budget)
        assert len(scripted_model.engine.exchanges) == 1 and len(sample.tool_calls) == (budget >= len(first.tokens))
    (sample,) = scripted_model(
        [calls(("talk", {}))], tools=[Function(lambda: "x" * 10**8, name="talk")], max_tokens=200
    )
    assert sample.finish_reason == "length" and len(sample.tool_calls[0].result) < 20_000


def test_a_prompt_that_fits_only_without_its_schemas_is_refused_by_row(fake, model):
    rows = [{"question": "x" * size} for size in (5, 250)]
    with Yard([fake(model="tiny", context=400).url], model=model) as yard:
        assert [sample.error for sample in yard.generate(rows, sampling=Sampling(max_tokens=5))] == [None, None]
        short, long = yard.generate(rows, tools=[add], sampling=Sampling(max_tokens=5))
    assert short.error is None and long.error.startswith("row 1: its prompt") and "too long" in long.error


def test_an_id_that_the_tokenizer_lacks_fails_at_worst_its_own_episode(fake, model, tokenizer):
    def script(call):
        first = tokenizer.decode(call.context).count("assistant") == 1
        return [*tokenizer.encode(ADD), *[777] * ("bad" in tokenizer.decode(call.context)), 2] if first else [20, 2]

    with Yard([fake(model="tiny", script=script).url], model=model) as yard:
        bad, good = yard.generate([{"question": "bad"}, {"question": "good"}], tools=[add])
    assert "out of vocabulary" in bad.error and (good.error, good.segments[0].turns) == (None, 2)


def test_built_in_rewards_do_not_read_what_a_tool_said(scripted_model):
    rows = [{"question": "?", "answer": "3"}]
    assert scripted_model([ADD, "No idea"], rows, tools=[add], reward="gsm8k")[0].reward == 0
    assert scripted_model([ADD, "3"], rows, tools=[add], reward="exact_match")[0].reward == 1


def test_tags_stop_the_turn_and_are_answered_inside_it(family):
    scripted_model = ScriptedModel(*family("qwen3"), end="")

    def define(word: str):
        return f"<|im_end|>{word}"

    (sample,) = scripted_model(["So <define> ab </define>", "Done<|im_end|>"], tools=[define], tool_format="tags")
    first, second = scripted_model.engine.exchanges
    assert first.request.sampling.stop == ("</define>",) and "define" not in scripted_model.text(first.context)
    assert sample.text == "So <define> ab </define>\n\n<result><|im_end|>ab</result>\n\nDone"
    assert second.context.count(scripted_model.encode("<|im_end|>")[0]) == 1
    with pytest.raises(InputError, match="cannot be called in tags"):
        scripted_model(["x"], tools=[add], tool_format="tags")


def test_rows_choose_their_tools_and_their_agent(scripted_model):
    def other():
        return "o"

    async def mine(episode):
        await episode.generate()
        return 7

    schema = {"type": "function", "function": {"name": "add", "description": "the row's own"}}
    columns = [{}, {"tools": ["other"]}, {"tools": []}, {"extra_info": {"tool_selection": ["add"]}}]
    columns += [{"tools": json.dumps([schema])}, {"agent_name": "single_turn_agent"}, {"agent_name": "tool_agent"}]
    columns += [{"agent_name": "mine"}, {"agent_name": "evil.py:f"}, {"tools": ["missing"]}]
    samples = scripted_model(
        [ADD, "3"], [{"prompt": "?"} | row for row in columns], tools=[add, other], agent={"mine": mine}
    )
    assert [[use.outcome for use in sample.tool_calls] for sample in samples[:8]] == [
        ["ok"], ["error"], [], ["ok"], ["ok"], [], ["ok"], [],
    ]  # fmt: skip
    prompts = [scripted_model.text(sample.segments[0].prompt_ids) for sample in samples]
    assert [("add" in text, "other" in text) for text in prompts[:4]] == [(1, 1), (0, 1), (0, 0), (1, 0)]
    assert "the row's own" in prompts[4] and "add" not in prompts[5] and samples[7].reward == 7
    assert "agent_name 'evil.py:f'" in samples[8].error and "the tool 'missing'" in samples[9].error


def test_a_row_can_name_an_agent_of_the_same_file_or_a_registered_one(cli, fake, tmp_path):
    body = "async def {}(episode):\n    await episode.generate()\n    return {}\n"
    (tmp_path / "a.py").write_text(body.format("play", 1) + body.format("critic", 2))
    (tmp_path / "b.py").write_text(body.format("play", 3))
    rows = [{"prompt_token_ids": [11], "agent_name": name} for name in (None, "critic", "far", "tool_agent")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli(
        "run",
        "in.jsonl",
        "--engine",
        fake().url,
        "--agent",
        "a.py:play",
        "--agent",
        "far=b.py:play",
        "--out",
        "o.jsonl",
    )
    assert [json.loads(line)["reward"] for line in (tmp_path / "o.jsonl").read_text().splitlines()] == [1, 2, 3, 1]


def test_a_turn_encodes_and_decodes_only_itself(scripted_model, monkeypatch):
    from rollyard.chat.chat import Chat

    sizes = []
    for name in ("encode", "decode"):
        method = getattr(Chat, name)
        monkeypatch.setattr(Chat, name, lambda self, x, *a, m=method, **k: sizes.append(len(x)) or m(self, x, *a, **k))
    work = []
    for turns in (10, 100):
        sizes.clear()
        assert scripted_model([ADD], tools=[add], max_turns=turns, max_tokens=10**5)[0].segments[0].turns == turns
        work.append(sum(sizes))
    assert work[1] <= 11 * work[0]


def test_reset_takes_token_ids():
    async def agent(episode):
        await episode.generate()
        episode.reset([5, 6])
        await episode.generate()

    with Yard([engine := Scripted(lambda request, turn: [9])], probe=False) as yard:
        (sample,) = yard.generate([[4]], agent=agent)
    assert [exchange.context for exchange in engine.exchanges] == [[4], [5, 6]] and len(sample.segments) == 2


@pytest.mark.parametrize(
    "setting", [{"max_turns": 0}, {"max_tool_tokens": 1.5}, {"thinking": "x"}, {"tool_format": "x"}, {"tools": [3]}]
)
def test_bad_settings_are_refused(scripted_model, setting):
    with pytest.raises(InputError, match=next(iter(setting)).removesuffix("s")):
        scripted_model(["x"], **setting)
