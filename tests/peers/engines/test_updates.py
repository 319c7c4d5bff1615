"""Weight updates on the real engine that PEER names."""

import os

import pytest

import servers
from rollyard import AsyncYard, InputError, RollyardError, Sampling, Yard
from updating import PROMPTS, load, nudged, serves, update_under_load

PEER = os.environ["PEER"]
TOKENS = 32
pytestmark = pytest.mark.timeout(1200)


async def check_modes(yard, folder, cases):
    await yard.update_weights(old := load(folder))
    for seed, (mode, transport) in enumerate(cases):
        new = nudged(load(folder), seed)
        gap = await update_under_load(yard, old, new, mode, TOKENS, transport=transport)
        print(f"{PEER}: {mode} by {transport} under 16 samples is within {gap:.1e}")
        assert gap < 1e-3
        old = new


class TestServer:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, folder):
        with servers.serve(PEER, folder, servers.ADVISED[PEER], {"VLLM_SERVER_DEV_MODE": "1"}) as url:
            yield url

    async def test_each_token_is_from_the_weights_that_it_names(self, url, folder):
        async with AsyncYard([url], model=folder) as yard:
            await check_modes(yard, folder, [(mode, "folder") for mode in ("recompute", "keep", "drain")])

    @pytest.mark.parametrize("transport", ["broadcast", "handles"])
    async def test_tensors_arrive_without_a_folder_where_a_cpu_can_take_them(self, url, folder, transport):
        async with AsyncYard([url], model=folder) as yard:
            if PEER == "sglang":
                await check_modes(yard, folder, [("recompute", transport), ("keep", transport)])
            else:
                with pytest.raises(InputError, match="use the transport 'folder'"):
                    await yard.update_weights(load(folder), transport=transport)

    def test_a_load_that_fails_leaves_the_earlier_weights(self, url, folder, tmp_path):
        (tmp_path / "pytorch_model.bin").write_bytes(b"broken")
        with Yard([url], model=folder) as yard:
            yard.update_weights(trained := nudged(load(folder)))
            with pytest.raises(RollyardError, match="no replica took the weights"):
                yard.update_weights(tmp_path)
            assert yard.version == 1 and serves(yard, trained)

    def test_a_saved_model_with_tied_embeddings_arrives(self, url, folder, tmp_path):
        (trained := nudged(load(folder), 7)).save_pretrained(tmp_path)
        with Yard([url]) as yard:
            yard.update_weights(tmp_path)
            assert serves(yard, trained)

    def test_a_stream_stays_within_its_bound(self, url, folder):
        settings = {"n": 2, "sampling": Sampling(max_tokens=8), "groups_per_batch": 1, "max_staleness": 1}
        with Yard([url], model=folder) as yard:
            yard.update_weights(trained := load(folder), version=0)
            for step, batch in enumerate(yard.stream(PROMPTS, **settings)):
                assert all(not s.error and step - 1 <= s.segments[0].versions.min() <= step for s in batch)
                yard.update_weights(nudged(trained, step))
            assert yard.version == 4 and serves(yard, trained)

    def test_it_sleeps_and_wakes_with_new_weights(self, url, folder):
        with Yard([url], model=folder) as yard:
            yard.sleep(discard=True)
            yard.update_weights(trained := nudged(load(folder), 9))
            yard.wake()
            assert serves(yard, trained)


async def test_in_process(folder, monkeypatch):
    for name, value in servers.ENV.items():
        monkeypatch.setenv(name, value)
    async with AsyncYard(model=folder, backend=PEER, engine_options=servers.CPU[PEER]) as yard:
        await check_modes(yard, folder, [("recompute", "folder"), ("keep", "folder")])
