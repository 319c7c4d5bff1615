"""OpenAI's and Anthropic's clients and LangChain's agent, on a real model: `make test-peer PEER=agents`."""

import asyncio
import json
import runpy
import signal
import urllib.request

import pytest

import servers
import tiny
from real_agents import EXAMPLES
from rollyard import Sampling, Yard
from rollyard.tools import Function
from serving import address, samples_in

pytestmark = pytest.mark.timeout(1200)
calculator = runpy.run_path(str(EXAMPLES / "calculator" / "calculator.py"))["calculator"]
TOOLS = Function(calculator).schemas
QUESTIONS = [f"What is {number} * 48?" for number in (613, 278, 905)]
SHOWN = [("348 * 27", "9396"), ("7215 - 1868", "5347")]  # this model calls a tool only after it has seen that done


def openai_history(question):
    messages = []
    for index, (sum, result) in enumerate(SHOWN):
        call = {"id": f"shown{index}", "type": "function"}
        call["function"] = {"name": "calculator", "arguments": json.dumps({"expression": sum})}
        messages += [
            {"role": "user", "content": f"What is {sum}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
            {"role": "assistant", "content": f"It is {result}."},
        ]
    return [*messages, {"role": "user", "content": question}]


def by_openai(url, question):
    import openai

    client, messages = openai.OpenAI(base_url=url, api_key="none"), openai_history(question)
    for _ in range(3):
        said = (
            client.chat.completions.create(model="m", messages=messages, tools=TOOLS, max_tokens=64).choices[0].message
        )
        messages.append(said)
        for call in said.tool_calls or ():
            result = calculator(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        if not said.tool_calls:
            break


def by_anthropic(url, question):
    import anthropic

    def results(pairs):
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in pairs],
        }

    client, messages = anthropic.Anthropic(base_url=url, api_key="none"), []
    for index, (sum, result) in enumerate(SHOWN):
        use = {"type": "tool_use", "id": f"shown{index}", "name": "calculator", "input": {"expression": sum}}
        messages += [{"role": "user", "content": f"What is {sum}?"}, {"role": "assistant", "content": [use]}]
        messages += [results([(use["id"], result)]), {"role": "assistant", "content": f"It is {result}."}]
    messages.append({"role": "user", "content": question})
    function = TOOLS[0]["function"]
    tools = [{"name": "calculator", "description": function["description"], "input_schema": function["parameters"]}]
    for _ in range(3):
        with client.messages.stream(model="m", max_tokens=64, messages=messages, tools=tools) as events:
            said = events.get_final_message()
        if not (uses := [block for block in said.content if block.type == "tool_use"]):
            break
        messages += [
            {"role": "assistant", "content": said.content},
            results((u.id, str(calculator(**u.input))) for u in uses),
        ]


def by_langchain(url, question):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="none", model="m", max_tokens=64, streaming=True)
    create_agent(model, [calculator]).invoke({"messages": openai_history(question)})


def check(name, samples, folder):
    gap = tiny.worst_gap(folder, [segment for sample in samples for segment in sample.segments], 0.7)
    calls = [use.result for sample in samples for use in sample.tool_calls]
    print(f"{name}: {len(samples)} episodes, tool results {calls}, within {gap:.1e}")
    assert all(sample.error is None and len(sample.segments) == 1 for sample in samples)
    assert gap < 1e-3 and calls and max(sample.segments[0].turns for sample in samples) > 1


async def test_each_plays_tool_episodes_through_the_gateway(cli, tmp_path):
    def play(agent, number):
        agent(f"{url}/episodes/{agent.__name__}{number}/v1", QUESTIONS[number])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(f"{url}/episodes/{agent.__name__}{number}/finish", b'{"reward": 1.0}').close()

    agents, folder = (by_openai, by_anthropic, by_langchain), servers.download()
    process = cli.start(
        "serve", "--model", folder, "--out", "o.parquet", "--port", 0, "--temperature", 0.7, "--seed", 1
    )
    try:
        url = address(process)
        for agent in agents:
            await asyncio.gather(*(asyncio.to_thread(play, agent, number) for number in range(3)))
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate()
    found = samples_in(tmp_path / "o.parquet")
    for agent in agents:
        check(agent.__name__, [found[f"{agent.__name__}{number}"] for number in range(3)], folder)


def test_langchain_plays_inside_generate():
    async def agent(episode):
        await asyncio.to_thread(by_langchain, episode.base_url, episode.messages[-1]["content"])

    with Yard(model=(folder := servers.download())) as yard:
        batch = yard.generate(QUESTIONS, agent=agent, max_turns=3, sampling=Sampling(temperature=0.7, seed=1))
    check("base_url", batch.samples, folder)
