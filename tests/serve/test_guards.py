"""ApiKeys and limits."""

import asyncio

import pytest
from aiohttp import web

import tiny_vision
from fake import Fake
from rollyard import AsyncYard, InputError
from rollyard.api.server import RequestLimits
from rollyard.chat.images import to_png
from rollyard.serve.gateway import ApiKeys
from serving import samples_in, serving, user
from trainable import until, versions_of

CHAT, HELLO = "/episodes/e/v1/chat/completions", {"messages": [user("Go.")]}


def bearer(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


def test_it_needs_a_key_to_listen_beyond_loopback():
    assert (
        ApiKeys.from_environ({}, "127.0.0.1")
        == ApiKeys.from_environ({}, "::1")
        == ApiKeys.from_environ({"ROLLYARD_SERVE_KEY": ""}, "localhost")
    )
    for host in ("0.0.0.0", "", "::", "example.test"):
        with pytest.raises(InputError, match="needs a key"):
            ApiKeys.from_environ({"ROLLYARD_SERVE_ADMIN_KEY": "a"}, host)
    with pytest.raises(InputError, match="must differ"):
        ApiKeys.from_environ({"ROLLYARD_SERVE_KEY": "a", "ROLLYARD_SERVE_ADMIN_KEY": "a"}, "0.0.0.0")


async def test_without_keys_the_pools_routes_are_closed_and_web_pages_are_turned_away(fake, family, tmp_path):
    async with serving(AsyncYard([fake().url], model=family("qwen3")[0]), tmp_path / "o.jsonl") as served:
        await served.post("/admin/sleep", {}, 403, **bearer(""))
        await served.post(CHAT, HELLO, 403, headers={"Origin": "http://page.test"})
        await served.post(CHAT, HELLO, 403, headers={"Host": "page.test"})
    assert not list(tmp_path.iterdir())


async def test_the_pools_routes_have_a_key_of_their_own(trainable, weights, family, tmp_path, caplog):
    caplog.set_level("DEBUG")
    first, second, out = trainable(), trainable(), tmp_path / "o.jsonl"
    async with serving(
        AsyncYard([first.url], model=family("qwen3")[0]), out, keys=("for-agents", "for-admins")
    ) as served:
        update = {"folder": str(weights(1))}
        for path, body, wrong in ((CHAT, HELLO, "for-admins"), ("/admin/weights", update, "for-agents")):
            for options in ({}, bearer(wrong), bearer("é")):
                await served.post(path, body, 401, **options)
        await served.post("/episodes/e/admin/weights", update, 404, **bearer("for-agents"))
        assert not first.routes and not first.calls
        assert (await served.post("/admin/weights", update, **bearer("for-admins")))["version"] == 1
        assert second.url in await served.post("/admin/engines", {"url": second.url}, **bearer("for-admins"))
        await until(lambda: second.held == 1 and not second.frozen)
        async with served.http.delete(
            served.url + "/admin/engines", json={"url": first.url}, **bearer("for-admins")
        ) as r:
            assert list(await r.json()) == [second.url]
        await served.post(CHAT, HELLO, headers={"X-Api-Key": "for-agents"})
        await served.post("/episodes/e/finish", {"reward": 1}, **bearer("for-agents"))
        async with served.http.get(served.url + "/metrics", **bearer("for-agents")) as reply:
            assert 'rollyard_gateway_answers_total{route="chat/completions",status="401"} 3.0' in await reply.text()
        assert [(await served.http.get(served.url + path)).status for path in ("/health", "/metrics")] == [200, 401]
    assert set(versions_of(samples_in(out)["e"])) == {1} and "for-a" not in caplog.text + out.read_text()


async def test_large_bodies_and_long_queues_are_refused(fake, family, tmp_path):
    async def endless():
        for _ in range(100):
            yield b" " * 100

    replica, settings = fake(), {"limits": RequestLimits(body_bytes=1000, requests=2), "max_episodes": 3}
    async with serving(AsyncYard([replica.url], model=family("qwen3")[0]), tmp_path / "o.jsonl", **settings) as served:
        await served.say("e", [user("x" * 1000)], 413)
        assert (await served.post("/v1/messages", status=413, data=endless()))["error"]["type"] == "request_too_large"
        replica.hung = True
        waiting = asyncio.gather(*(served.say(name, HELLO["messages"]) for name in "ab"))
        await until(lambda: len(replica.running) == 2)
        assert (await served.say("c", HELLO["messages"], 429))["type"] == "rate_limit_error"
        replica.hung = False
        await waiting
        await served.say("c", HELLO["messages"])
        assert "3 episodes are open" in (await served.say("d", HELLO["messages"], 429))["message"]


async def test_no_file_is_read_and_a_url_is_fetched_only_from_an_allowed_host(tmp_path):
    png, asked = to_png(tiny_vision.picture(1)), []
    (tmp_path / "a.png").write_bytes(png)

    async def handle(self, request):
        asked.append(request.path)
        if request.path == "/moved":
            raise web.HTTPFound("/a.png")
        return web.Response(body=png * (1 if request.path == "/a.png" else 9000))

    def showing(url):
        return [user([{"type": "image_url", "image_url": {"url": url}}])]

    host, limits = (
        type("Images", (Fake,), {"_handle": handle})(),
        RequestLimits(body_bytes=100_000, image_hosts={"127.0.0.1"}),
    )
    yard = AsyncYard(model=tiny_vision.save(tmp_path / "tiny", "idefics3"))
    async with serving(yard, out := tmp_path / "o.jsonl", limits=limits) as served:
        for url, why in (
            (str(tmp_path / "a.png"), "must be a data URL"),
            (f"file://{tmp_path}/a.png", "must be a data URL"),
            (f"http://localhost:{host.port}/a.png", "no image is fetched from localhost"),
            (f"{host.url}/moved", "no redirect"),
            (f"{host.url}/huge", "has over 100000 bytes"),
            ("data:image/png;base64,AAAA", "cannot be read"),
        ):
            assert why in (await served.say("e", showing(url), 400))["message"]
        await served.say("e", showing(f"{host.url}/a.png"), max_tokens=1)
    host.close()
    assert asked == ["/moved", "/huge", "/a.png"] and samples_in(out)["e"].segments[0].images == [png]
