from rollyard.report.sample import render
from rollyard.store.records import flatten
from runs import sample


def test_control_characters_in_a_models_text_are_escaped():
    text = render(flatten(sample(0, 0, [])), lambda tokens: "\x1b[2J[red]")
    assert "\x1b" not in text.plain and "\\x1b[2J[red]" in text.plain
