"""Each trainer's rows are recognised without flags, and mean the same from any container."""

import json

import pandas as pd
import pyarrow as pa
import pytest

from rollyard import InputError, Layout, Sampling
from rollyard.chat.chat import Chat
from rollyard.prompts import Preparer, read_rows

MESSAGES = [{"role": "user", "content": "2+2?"}]
CHAT = "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "number"}}}}}]


@pytest.fixture
def prepare(model):
    def run(source, context=None, chat=None, **layout):
        preparer = Preparer(Layout(**layout), Sampling(), 1, chat or Chat(model), context)
        return list(preparer.prompts(read_rows(source, Layout(**layout))))

    return run


@pytest.mark.parametrize(
    ("row", "text", "answer", "source"),
    [
        (
            {"prompt": MESSAGES, "data_source": "gsm8k", "reward_model": {"ground_truth": "4"}, "extra_info": None},
            CHAT,
            "4",
            "gsm8k",
        ),
        (
            {"messages": [*MESSAGES, {"role": "assistant", "content": "4"}], "prompt": "flat", "tools": ["add"]}
            | {"dataset": ["math"], "ground_truth": ["4"]},
            CHAT,
            ["4"],
            ["math"],
        ),
        ({"input": "2+2?", "label": "4", "metadata": {"rm_type": "f1"}}, "2+2?", "4", "f1"),
        ({"prompt": "2+2?", "solution": "4", "images": None}, "2+2?", "4", None),
        ({"prompt": [*MESSAGES, {"role": "assistant", "content": "It is"}]}, CHAT + "It is", None, None),
        (
            {"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "m", "messages": MESSAGES}},
            CHAT,
            None,
            None,
        ),
        ({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "2+2?"}}, "2+2?", None, None),
        ({"question": "2+2?", "answer": "<<2+2=4>>\n#### 4"}, CHAT, "4", None),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]}, CHAT, None, None),
        (MESSAGES, CHAT, None, None),
        ("2+2?", "2+2?", None, None),
    ],
)
def test_rows_are_recognised(prepare, tokenizer, row, text, answer, source):
    (prompt,) = prepare([row])
    assert prompt.error is None and tokenizer.decode(prompt.token_ids) == text
    assert (prompt.answer, prompt.data_source) == (answer, source)


def test_an_openai_body_brings_its_own_settings(prepare):
    body = {"messages": MESSAGES, "max_completion_tokens": 9, "temperature": 0.3, "stop": "x", "n": 3, "top_p": None}
    given, plain, biased = prepare(
        [{"custom_id": "a", "body": body}, MESSAGES, {"custom_id": "b", "body": body | {"logit_bias": {"1": 5}}}]
    )
    assert given.sampling == Sampling(max_tokens=9, temperature=0.3, stop=["x"])
    assert (given.n, given.metadata) == (3, {"custom_id": "a"})
    assert (plain.sampling, plain.n) == (Sampling(), 1)
    assert "logit_bias" in biased.error and biased.metadata["custom_id"] == "b"


def test_flags_name_columns_and_choose_chat(model, tokenizer):
    layout = Layout(prompt_column="query", answer_column="info.gold", chat=True)
    rows = read_rows([{"Query": "2+2?", "prompt": "no", "info": {"gold": 4}}], layout)
    (prompt,) = Preparer(layout, Sampling(), 1, Chat(model)).prompts(rows)
    assert (tokenizer.decode(prompt.token_ids), prompt.answer, prompt.metadata["prompt"]) == (CHAT, 4, "no")


def test_nested_rows_give_the_same_ids_from_every_container(prepare, tmp_path):
    other = [{"type": "function", "function": {"name": "neg", "parameters": {"properties": {"b": {"type": "number"}}}}}]
    rows = [
        {"prompt": MESSAGES, "tools": TOOLS},
        {"prompt": [MESSAGES[0] | {"name": "x"}], "tools": other},
        {"prompt": MESSAGES, "tools": None},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    quoted = [row | {"tools": row["tools"] and json.dumps(row["tools"])} for row in rows]
    sources = [*tmp_path.glob("a.*"), pd.read_parquet(tmp_path / "a.parquet"), pa.Table.from_pylist(rows), quoted]
    expected = [prompt.token_ids.tolist() for prompt in prepare(rows)]
    assert len({tuple(ids) for ids in expected}) == 3
    for source in sources:
        assert [prompt.token_ids.tolist() for prompt in prepare(source)] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, "part of type 'audio'"),
        ({"prompt": MESSAGES, "audios": ["a.wav"]}, "only text"),
        ({"prompt": [{"content": "x"}]}, "role"),
        ({"prompt": MESSAGES, "tools": TOOLS}, "too long for the context of 60"),
        ({"prompt": "x " * 4_000_000}, "8000000 characters, is too long"),
        ({"prompt_token_ids": [5] * 60}, "60 tokens, is too long"),
    ],
    ids=range(6),
)
def test_a_row_that_cannot_run_is_refused_alone(prepare, row, message):
    good, bad = prepare([MESSAGES, row], context=60)
    assert good.error is None and bad.error.startswith("row 1: ") and message in bad.error


def test_a_template_from_a_file_replaces_the_models(prepare, model, tokenizer, tmp_path):
    (template := tmp_path / "t.jinja").write_text("\ufeffQ: {{ messages[0].content }} A:")
    assert tokenizer.decode(prepare([MESSAGES], chat=Chat(model, template))[0].token_ids) == "Q: 2+2? A:"
    template.write_text("{% for message in messages %}")
    with pytest.raises(InputError, match=r"t\.jinja"):
        Chat(model, template)


def test_text_without_a_tokenizer_names_the_flag():
    with pytest.raises(InputError, match="--model"):
        list(Preparer(Layout(), Sampling(), 1).prompts(read_rows(["text"], Layout())))


def test_a_refused_row_keeps_its_metadata_and_not_its_token_ids():
    row = {"prompt_token_ids": [5, 6, 7], "extra_info": {"id": 1}}
    (prompt,) = Preparer(Layout(), Sampling(), 1, context_tokens=3).prompts(read_rows([row], Layout()))
    assert "too long" in prompt.error
    assert (prompt.token_ids.tolist(), prompt.metadata) == ([], {"extra_info": {"id": 1}})
