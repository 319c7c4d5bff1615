"""Files as people save them give the clean file's rows, or a message that names the cause."""

import gzip
import json
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard import InputError, Layout, Sampling
from rollyard.prompts import Preparer, jsonfile, read_rows
from rollyard.prompts.layout import MAX_ROW_CHARS
from rollyard.prompts.sources import count_rows, fingerprint

ROWS = [{"question": 'Café, "au" lait;\nok?', "answer": "1"}, {"question": "Two", "answer": "2"}]
EXPECTED = [(row["question"], row["answer"], None) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Café, ""au"" lait;\nok?",1\nTwo,2\n'
CLEAN = {"a.jsonl": JSONL, "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False), "a.csv": CSV}


def read(source, **layout):
    layout = Layout(**layout)
    prompts = Preparer(layout, Sampling(), 1, tokenize=False).prompts(read_rows(source, layout))
    return [(prompt.text, prompt.answer, prompt.error) for prompt in prompts]


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip(),
        lambda text: "\n \n" + text + "\n\n",
        lambda text: text.replace("question", "Question").replace("answer", "ANSWER"),
    ],
)
def test_encodings_line_ends_blank_lines_and_letter_case(save, name, change):
    assert read(save(name, change(CLEAN[name]))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'question;answer\n"Café, ""au"" lait;\nok?";1\n;\nTwo;2\n'),
        ("a.tsv", 'question\tanswer\t\n"Café, ""au"" lait;\nok?"\t1\t\nTwo\t2\t\n'),
        ("a.CSV", "sep=,\nMy export, 2026\n\n" + CSV),
        ("a.csv", "\ufeff" + CSV.replace("Two", "\ufeffquestion,answer\nTwo")),
        ("a.csv", 'question, answer\n"Café, ""au"" lait;\nok?", 1\nTwo, "2"\n'),
        ("a.json", JSONL),
        ("a.jsonl", CLEAN["a.json"]),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
    ],
)
def test_delimiters_titles_and_mixed_up_suffixes(save, name, content):
    assert read(save(name, content)) == EXPECTED


def test_text_and_one_column_csv_keep_their_commas(save):
    expected = [("a, b; c", None, None), (" d", None, None)]
    assert read(save("a.txt", "a, b; c\r\n\r\n d")) == expected == read(save("a.csv", "prompt\na, b; c\n d\n"))


def test_another_encoding_is_named_and_can_be_given(save):
    path = save("a.csv", CSV.encode("cp1252"))
    assert "--encoding" in read(path)[0][2] and read(path)[1] == EXPECTED[1]
    assert read(path, encoding="cp1252") == EXPECTED


GOOD = '{"prompt": "ok"}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"prompt": \n{GOOD}', "row 1 (line 3): it is not valid JSON"),
        ("a.jsonl", f"{GOOD}\nnull\n{GOOD}", "it is null"),
        ("a.jsonl", f'{GOOD}\n{{"other": 1}}\n{GOOD}', "its columns are: other"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": " "}}\n{GOOD}', "is empty"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": [1, -2]}}\n{GOOD}', "token ids must be from 0"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": [1, 2.5]}}\n{GOOD}', "whole numbers"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": [[1], 2]}}\n{GOOD}', "whole numbers"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "\\ud800"}}\n{GOOD}', "not valid UTF-8"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "sampling": {{"top_p": 7}}}}\n{GOOD}', "top_p must be"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "x": {"[" * 70}{"]" * 70}}}\n{GOOD}', "nested deeper"),
        ("a.jsonl", f"{GOOD}\n{'[' * 200_000}\n{GOOD}", "nested deeper"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "LARGE"}}\n{GOOD}', "16 MiB"),
        ("a.json", f'[{GOOD}, {{"prompt": "LARGE"}}, {GOOD}]', "16 MiB"),
        ("a.json", f'[{GOOD},\n{{"prompt": oops}}, {GOOD}]', "row 1 (line 2): it is not valid JSON"),
        ("a.txt", "ok\nLARGE\nok", "16 MiB"),
        ("a.csv", "prompt,id\nok,1\nLARGE,2\nok,3", "16 MiB"),
        ("a.csv", "prompt,id\nok,1\nTotal,1\nok,3", "row of totals"),
        ("a.csv", "prompt,id\nok,1\na,b,2\nok,3", "3 cells and the header has 2"),
        ("a.csv", 'prompt,id\nok,1\n"open,2\nok,3', "quotes do not pair up"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_row_is_reported_by_position_and_the_others_are_read(save, name, content, message):
    first, bad, last = read(save(name, content.replace("LARGE", "x" * (MAX_ROW_CHARS + 9))))
    assert first == last == ("ok", None, None) and f"{name}, row 1" in bad[2] and message in bad[2]


@pytest.mark.parametrize(("name", "content"), [("a.json", f"[{GOOD}, {GOOD[:9]}"), ("a.json", f"[{GOOD},")])
def test_a_file_that_is_cut_short_gives_its_rows_and_says_so(save, name, content):
    good, bad = read(save(name, content))
    assert good[2] is None and "cut short" in bad[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.jsonl", '{"query": "a"}\n' * 200, "columns are: query.*--prompt-column"),
        ("a.jsonl", '{"instruction": "a", "input": "b"}', "--prompt-column"),
        ("a.jsonl", "<html>", "not valid JSON"),
        ("a.json", '// "rows"\n[]', "line 1 begins with '/'"),
        ("a.csv", "a,b\n1,2", "--prompt-column"),
        ("a.csv", "prompt,Prompt\n1,2", "twice"),
        ("a.csv", b"PK\x03\x04...", "Excel"),
        ("a.parquet", JSONL, "[Pp]arquet"),
        ("a.jsonl.gz", JSONL, "gzip"),
        ("a.docx", "", "suffix"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_file_is_refused_by_name(save, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(save(name, content))


def test_a_mistyped_path_is_not_taken_for_a_hub_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read("data/train.parquet")


def test_a_row_over_the_limit_in_parquet_fails_alone(tmp_path):
    pq.write_table(pa.table({"prompt": ["ok", "x" * (MAX_ROW_CHARS + 1), "ok"]}), tmp_path / "a.parquet")
    assert [error and "16 MiB" in error for *_, error in read(tmp_path / "a.parquet")] == [None, True, None]


@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.large_list(pa.int64()), pa.list_(pa.uint16(), 2)])
def test_token_ids_of_any_integer_type_and_from_any_slice(kind):
    ids = [[row, row + 1] for row in range(200)]
    prompts = Preparer(Layout(), Sampling(), 1).prompts(
        read_rows(pa.table({"prompt_token_ids": pa.array(ids, kind)})[3:], Layout())
    )
    assert [prompt.token_ids.tolist() for prompt in prompts] == ids[3:]


def test_a_slice_is_read_counted_and_part_of_the_fingerprint(tmp_path):
    pd.DataFrame({"prompt": list("abcde")}).to_parquet(path := tmp_path / "a.parquet")
    assert [text for text, *_ in read(f"{path}@[1:3]")] == ["b", "c"] and count_rows(f"{path}@[1:]", Layout(), 9) == 4
    assert fingerprint(f"{path}@[1:3]") != fingerprint(f"{path}@[1:4]")


def test_a_hub_data_set_is_streamed_by_split(tmp_path, monkeypatch):
    """The real library reads a folder in place of the hub."""
    import datasets

    for split, text in (("train", JSONL), ("test", '{"question": "T", "answer": "3"}')):
        (tmp_path / f"{split}.jsonl").write_text(text)
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: load({"org/set": str(tmp_path)}[name], *a, **k))
    assert read("org/set") == EXPECTED and read("hf://datasets/org/set", split="test") == [("T", "3", None)]
    with pytest.raises(InputError, match="one of train, test"):
        read("org/set", split="dev")


VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('a"\\]}{[,\n'),
    lambda v: st.lists(v) | st.dictionaries(st.text('"\\}'), v),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(VALUES, max_size=5), st.integers(1, 7))
def test_the_json_scanner_agrees_with_a_parser_wherever_its_reads_end(values, step):
    class ShortReads:
        text = json.dumps(values)[1:-1]

        def read(self, size):
            piece, self.text = self.text[:step], self.text[step:]
            return piece

    scanner, found = jsonfile._Scanner(ShortReads()), []
    while scanner.next_char():
        found.append(json.loads(scanner.value()))
    assert found == values


@pytest.mark.slow
def test_parquet_with_over_2_gb_of_nested_strings_is_streamed(tmp_path):
    tests = pa.array([{"ground_truth": {"inputs": [f"{row}" + "x" * 2**20]}} for row in range(100)])
    table = pa.concat_tables([pa.table({"prompt": ["p"] * 100, "reward_model": tests})] * 22)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2200, use_dictionary=False, write_batch_size=8)
    program = (
        "import re, sys; from rollyard.prompts import Layout, read_rows\n"
        "print(sum(1 for _ in read_rows(sys.argv[1], Layout())))\n"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    count, peak_kb = map(int, subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.parquet"]).split())
    assert count == 2200 and peak_kb < 900_000
