"""What every policy promises, under any order of events."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.engines import Load
from rollyard.schedule import Ticket
from rollyard.schedule.choice import POLICIES
from rollyard.schedule.planner import Planner

ACTIONS = ["submit"] * 3 + ["progress"] * 3 + ["turn", "end", "fail", "withdraw", "join", "leave", "observe"]
ROLES = ["both", "both", "prefill", "decode"]


@pytest.mark.parametrize("name", POLICIES)
@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3), st.integers(1, 12)), min_size=10, max_size=60))
def test_each_ticket_starts_once_where_it_may_and_nothing_is_left_behind(name, steps):
    policy, up, waiting, running, paused, now = POLICIES[name](), set(), [], [], [], 0.0

    def join(replica):
        policy.join(replica, [4000, None][replica % 2], ROLES[replica])
        up.add(replica)

    def submit(ticket):
        policy.submit(now, ticket)
        waiting.append(ticket)

    def follow(old, tool_tokens=0, avoid=None):
        """Return the sample's next ticket."""
        added = old.made + tool_tokens
        return dataclasses.replace(
            old,
            response_tokens=old.response_tokens + added,
            budget=max(old.budget - added, 1),
            deadline=None,
            avoid=avoid,
            made=0,
            replica=None,
            cached_tokens=0,
        )

    def finish(tickets, index):
        policy.finish(now, ticket := tickets.pop(index % len(tickets)), [None, 0][index % 2])
        return ticket

    def decide():
        for ticket in policy.decide(now):
            assert ticket.replica in up and (ROLES[ticket.replica] == "prefill") == (ticket.stage == "prefill")
            waiting.remove(ticket)
            running.append(ticket)

    for replica in range(3):
        join(replica)
    for action, replica, size in steps:
        now += size / 4
        if action == "submit":
            prompt = np.array([0] * 300 + [size] * 200 * size, np.int32)
            for _ in range(size):
                ticket = Ticket(object(), size, prompt, 0, 5000, last=size % 2 == 0, stage=ROLES[replica])
                ticket.deadline = now + 9 if size == 5 else None
                ticket.watched, ticket.movable = size != 3, size != 4
                submit(ticket)
        elif action == "progress":
            for ticket in running:
                if ticket.watched and ticket.replica != replica:
                    ticket.made += 8 * size * (1 + ticket.replica)
            for ticket in policy.review(now):
                assert ticket.movable and ticket.watched
                submit(follow(finish(running, running.index(ticket))))
            while paused:
                submit(follow(paused.pop(), 100 * size))
        elif action == "turn" and running:
            paused.append(finish(running, size))
        elif action == "fail" and running:
            submit(follow(ticket := finish(running, size), avoid=ticket.replica))
        elif action in ("end", "withdraw") and (tickets := running if action == "end" else waiting):
            policy.close(finish(tickets, size).sample, action == "end")
        elif action == "join":
            join(replica)
        elif action == "leave" and replica in up:
            policy.leave(replica)
            up.remove(replica)
        elif action == "observe":
            policy.observe(replica, Load(running=size * 9, kv_used=size / 12))
        if size != 7:
            decide()
    for ticket in paused:
        policy.close(ticket.sample, False)
    join(0)
    join(2)
    decide()
    while running:
        policy.close(finish(running, 0).sample, True)
        decide()
    assert not waiting
    if isinstance(policy, Planner):
        pool = policy.state
        assert not np.any([pool.kv_tokens, pool.num_seqs, pool.work_s, [state.requests for state in pool.replicas]])
        assert policy.review_s is None
