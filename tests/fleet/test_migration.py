import pytest

from fake import assert_exact, rows
from rollyard import Sampling, Yard

LONG = Sampling(max_tokens=400, ignore_eos=True, seed=1)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_samples_leave_a_slow_replica_with_all_their_tokens(fake, kind, caplog):
    slow, fast = fake(kind, step_s=0.02, cumulative=False), fake(kind, step_s=0.002, cumulative=False)
    with Yard([slow.url, fast.url]) as yard:
        batch = yard.generate(rows(8), sampling=LONG)
    assert [(sample.error, sample.generated_tokens) for sample in batch] == [(None, 400)] * 8
    migrated = [sample.segments[0] for sample in batch if len(sample.segments[0].events) > 1]
    assert migrated and "go on elsewhere" not in caplog.text
    for segment in migrated:
        assert [(event.replica, event.outcome) for event in segment.events] == [
            (slow.url, "recalled"),
            (fast.url, "length"),
        ]
        assert segment.response_ids[: segment.events[0].tokens].tolist() in [call.sent for call in slow.calls]
        assert_exact(segment)


def test_a_request_that_a_migration_would_change_stays(fake):
    with Yard([fake(step_s=0.008).url, fake(step_s=0.001).url]) as yard:
        batch = yard.generate(rows(8), sampling=LONG.replace(frequency_penalty=0.5))
    assert {len(sample.segments[0].events) for sample in batch} == {1}
