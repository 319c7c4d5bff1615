"""A reward gives the result that a direct call would give, unless the user asks for a copy."""

import functools
import importlib
import os
import sys
import textwrap
import threading

import numpy as np
import pytest

from fake import rows
from rollyard import Yard

WEIGHT = 0
CALLS = 0


def annealed():
    return WEIGHT


@pytest.fixture
def yard(fake):
    with Yard([fake().url]) as yard:
        yield yard


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Write and import a module of the user's own project."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    names = []
    yield load
    for name in names:
        del sys.modules[name]


def rewards_by_step(yard, reward, set_step, **options):
    """Run a stream of three batches, between which the trainer changes something."""
    set_step(0)
    rewards = []
    for step, batch in enumerate(yard.stream(rows(3), reward=reward, groups_per_batch=1, **options), 1):
        rewards += [sample.error or sample.reward for sample in batch]
        set_step(step)
    return rewards


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("isolate", [None, False, True])
def test_a_global_that_the_trainer_anneals(fake, monkeypatch, isolate, workers):
    set_step = functools.partial(monkeypatch.setitem, globals(), "WEIGHT")
    with Yard([fake().url], workers=workers) as yard:
        assert rewards_by_step(yard, annealed, set_step, isolate_reward=isolate) == [0, 1, 2]


SETTINGS = """
import os, types
import numpy as np

WEIGHT, TABLE, ARRAY, ARGS = 0, {"weight": 0}, np.zeros(1), types.SimpleNamespace(weight=0)

class Config:
    weight = 0

def helper():
    return WEIGHT

def set_step(step):
    global WEIGHT
    WEIGHT = TABLE["weight"] = ARRAY[0] = ARGS.weight = Config.weight = helper.weight = step
    os.environ["ROLLYARD_TEST_WEIGHT"] = str(step)
"""


@pytest.mark.parametrize(
    "expression",
    [
        "settings.WEIGHT",
        "helper()",
        "helper.weight",
        "TABLE['weight']",
        "settings.TABLE['weight']",
        "settings.ARRAY[0]",
        "settings.ARGS.weight",
        "Config.weight",
        "int(os.environ['ROLLYARD_TEST_WEIGHT'])",
        "__import__('settings').WEIGHT",
        "sys.modules['settings'].WEIGHT",
        "globals()['settings'].WEIGHT",
        "eval('settings').WEIGHT",
    ],
)
def test_each_way_of_reading_a_value_that_changes(yard, own_module, monkeypatch, expression):
    monkeypatch.setenv("ROLLYARD_TEST_WEIGHT", "")
    settings = own_module("settings", SETTINGS)
    head = "import os, sys, settings\nfrom settings import TABLE, Config, helper\n"
    user = own_module("user", f"{head}def reward():\n    return {expression}\n")
    assert rewards_by_step(yard, user.reward, settings.set_step) == [0, 1, 2]


def test_a_closure_that_the_trainer_anneals(yard):
    def set_step(step):
        nonlocal weight
        weight = step

    weight = None
    assert rewards_by_step(yard, lambda: weight, set_step) == [0, 1, 2]


def test_what_a_reward_changes_is_changed_once_for_the_caller(yard, own_module, monkeypatch):
    def counts():
        global CALLS
        CALLS += 1
        return 1

    monkeypatch.setitem(globals(), "CALLS", 0)
    for _ in range(3):
        yard.generate(rows(1), reward=counts)
    log = own_module("log", "SEEN = []\ndef note(row):\n    SEEN.append(row)\n    return 1\n")
    yard.generate(rows(4), reward=lambda metadata: log.note(metadata["id"]))
    assert (CALLS, sorted(log.SEEN)) == (3, [0, 1, 2, 3])


def test_a_reward_that_cannot_be_copied_exactly_runs_in_the_caller(yard):
    class CodeChecker:
        def score(self):
            return os.getpid()

    lock, large = threading.Lock(), np.zeros(1 << 20)
    for reward in (CodeChecker().score, lambda: lock and os.getpid(), lambda: large.size and os.getpid()):
        assert yard.generate(rows(1), reward=reward).samples[0].reward == os.getpid()
    assert yard.generate(rows(1), reward=lambda: os.getpid()).samples[0].reward != os.getpid()
