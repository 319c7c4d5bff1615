from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.schedule import Schedule, Ticket


def pool(replicas, kv_tokens=None):
    schedule = Schedule()
    for replica in range(replicas):
        schedule.join(replica, kv_tokens)
    return schedule


def submit(schedule, group, size, n=8, preamble=(), **fields):
    prompt = np.array([*preamble, *[group] * size], np.int32)
    tickets = [Ticket(group, prompt, **{"response_tokens": 0, "max_tokens": 512, **fields}) for _ in range(n)]
    for ticket in tickets:
        schedule.submit(ticket)
    return tickets


def places(tickets):
    return {ticket.replica for ticket in tickets}


def test_groups_stay_whole_and_are_balanced_by_work_not_by_count():
    schedule = pool(2)
    small = [submit(schedule, group, 1000) for group in range(6)]
    large = submit(schedule, 9, 9000)
    assert schedule.decide()[:8] == large
    assert all(len(places(tickets)) == 1 for tickets in (*small, large))
    assert sum(places(tickets) == places(large) for tickets in small) <= 1


def test_a_prompt_goes_back_to_where_it_or_its_preamble_is_cached():
    schedule, homes = pool(4), {}
    for group in range(4):
        tickets = submit(schedule, group, 100, n=1, preamble=[100 + group] * 4000)
        schedule.decide()
        homes[group] = places(tickets)
        schedule.finish(tickets[0], 10)
    for group in (2, 0, 3):
        tickets = submit(schedule, 10 + group, 100, n=1, preamble=[100 + group] * 4000)
        schedule.decide()
        assert places(tickets) == homes[group]
    assert len(set().union(*homes.values())) == 4


def test_a_lone_group_is_split_only_if_its_prompt_is_cheap_to_repeat():
    schedule = pool(4)
    cheap = submit(schedule, 1, 50)
    assert len(places(schedule.decide())) == 4 == len(places(cheap))
    schedule = pool(4)
    submit(schedule, 1, 20_000, max_tokens=8)
    assert len(places(schedule.decide())) == 1


def test_work_waits_here_until_its_kv_fits_and_later_turns_go_home_at_once():
    schedule = pool(2, kv_tokens=10_000)
    groups = [submit(schedule, group, 7000) for group in range(3)]
    assert len(schedule.decide()) == 16
    (later,) = submit(schedule, 0, 7000, n=1, response_tokens=900, home=groups[0][0].replica)
    assert schedule.decide() == [later] and later.replica == groups[0][0].replica
    for ticket in groups[1]:
        schedule.finish(ticket, 500)
    assert places(schedule.decide()) == places(groups[1])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["submit", "finish", "withdraw", "join", "leave"]), st.integers(0, 2), st.integers(1, 5)
        )
    )
)
def test_each_ticket_starts_once_on_a_replica_that_is_up_and_no_load_is_left(steps):
    schedule, up, waiting, running, starts = pool(3, kv_tokens=3000), {0, 1, 2}, [], [], Counter()

    def decide():
        for ticket in schedule.decide():
            assert ticket.replica in up
            waiting.remove(ticket)
            running.append(ticket)
            starts[ticket] += 1

    for action, replica, size in steps:
        if action == "submit":
            hint = {"home": replica} if size == 1 else {"avoid": replica} if size == 2 else {}
            waiting += submit(schedule, size, size * 700, n=size, **hint)
        elif action in ("finish", "withdraw") and (tickets := running if action == "finish" else waiting):
            schedule.finish(tickets.pop(size % len(tickets)), size)
        elif action == "join":
            schedule.join(replica, 3000)
            up.add(replica)
        elif action == "leave":
            schedule.leave(replica)
            up.discard(replica)
        decide()
    schedule.join(0, 3000)
    up.add(0)
    decide()
    while running:
        schedule.finish(running.pop())
        decide()
    assert not waiting and set(starts.values()) <= {1} and [schedule.work(replica) for replica in range(3)] == [0, 0, 0]
