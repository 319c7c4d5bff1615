from fake import rows
from rollyard import Yard


def test_a_batch_of_failures_has_no_made_up_figures(fake):
    with Yard([fake(script=lambda _: 400).url]) as yard:
        figures = yard.generate(rows(2), reward=lambda: 1).metrics
    assert figures["rollout/error_rate"] == 1 and not any("reward" in name or "length" in name for name in figures)
