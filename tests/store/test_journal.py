"""Journals that a release wrote can be resumed, and a damaged one keeps its complete frames."""

import shutil
from pathlib import Path

import pytest

from rollyard import InputError
from rollyard.store.journal import Journal
from rollyard.store.output import read_records
from rollyard.store.records import flatten

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def test_format_1_of_the_journal_resumes(cli, fake, tmp_path):
    for name in ("prompts.jsonl", "reward.py"):
        shutil.copy(FIXTURES / name, tmp_path)
    shutil.copy(FIXTURES / "journal-1", tmp_path / "out.jsonl.journal")
    replica = fake(has_experts=True, script=lambda call: [20, 21, 22, 2][len(call.context) - 3 :])
    flags = ["-n", 2, "--reward", "reward.py:half", "--routed-experts", "--resume"]
    cli("run", "prompts.jsonl", "--engine", replica.url, "--out", "out.jsonl", *flags, status=1)
    assert [call.context for call in replica.calls] == [[12, 11, 12, 20, 21]] * 2
    for ours, theirs in zip(
        read_records(tmp_path / "out.jsonl"), read_records(FIXTURES / "output-1.jsonl"), strict=True
    ):
        assert (ours.response_ids, ours.logprobs, ours.reward) == (theirs.response_ids, theirs.logprobs, theirs.reward)


def test_a_journal_cut_at_any_byte_keeps_exactly_its_whole_frames(batch, tmp_path):
    journal, ends = Journal(path := tmp_path / "journal"), []
    journal.begin({"settings": {}})
    for sample in batch.samples[:3]:
        journal.add(flatten(sample))
        ends.append(path.stat().st_size)
    journal.close()
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        for padding in (b"", bytes(40 if size >= 20 else 0)):  # after a power cut, a file may end in zeros
            path.write_bytes(whole[:size] + padding)
            journal = Journal(path)
            journal.load()
            expected = sum(end <= size or (whole[:size] + padding).startswith(whole[:end]) for end in ends)
            assert len(list(journal.records())) == journal.samples == expected
            journal.close()


def test_a_journal_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "journal").write_bytes(b"rollyard journal 99\n")
    with pytest.raises(InputError, match="newer rollyard"):
        Journal(tmp_path / "journal").load()
