from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.engines.embedded.slots import SCRATCH, SlotTrie


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([None, "a"]), st.lists(st.integers(0, 2), min_size=1, max_size=6), st.booleans())
    )
)
def test_a_slot_always_holds_the_kv_of_its_own_prefix(requests):
    slots, written, live = SlotTrie(12), {}, []
    for salt, context, keep in requests:
        while slots.available < len(context):
            slots.release(live.pop(0)[2])
        held = []
        slots.match(salt, held, context, len(context) - 1)
        for end in range(len(held) + 1, len(context) + 1):
            if (slot := slots.extend(salt, held, context[end - 1])) != SCRATCH:
                written[slot] = salt, context[:end]
        live.append((salt, context, held))
        for live_salt, prefix, live_slots in live:
            assert [written[slot] for slot in live_slots] == [
                (live_salt, prefix[: end + 1]) for end in range(len(prefix))
            ]
        if not keep:
            slots.release(live.pop()[2])
        assert slots.used == len({slot for *_, live_slots in live for slot in live_slots})
