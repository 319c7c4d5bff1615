"""Tools and images on a real model, for whichever engine the caller has."""

import json
import shutil
from pathlib import Path

import tiny
import tiny_vision
from rollyard import Sampling
from rollyard.tools import ToolResult

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def check_tools(yard, folder, example="calculator"):
    sampling = Sampling(max_tokens=160, temperature=0.7, seed=1)
    files = EXAMPLES / example
    batch = yard.generate(files / "rows.jsonl", n=2, tools=files / "tools.yaml", sampling=sampling)
    calls = [use for sample in batch for use in sample.tool_calls]
    gap = tiny.worst_gap(folder, [segment for sample in batch for segment in sample.segments], 0.7)
    good, right = sum(use.outcome == "ok" for use in calls), sum(sample.reward or 0 for sample in batch)
    print(f"{example}: {len(batch)} episodes, {good} good calls of {len(calls)}, {right:g} right, within {gap:.1e}")
    assert [sample.error for sample in batch] == [None] * 8 and good >= 2 and gap < 1e-3


def vision_model(folder):
    """SmolVLM, with an image in at most five tiles and not seventeen, as each takes a CPU seconds."""
    from huggingface_hub import snapshot_download

    shutil.copytree(snapshot_download(VISION_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]), folder)
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    return str(folder)


def check_images(yard, folder):
    from PIL import Image

    from rollyard import ToolCall

    def camera():
        return ToolResult("What colour is this one?", [Image.new("RGB", (200, 50), "green")])

    async def agent(episode):
        said = [(await episode.generate(max_tokens=12)).text]
        if episode.row:
            await episode.call_tools([ToolCall("camera", {}, "c00000000")])
            said.append((await episode.generate(max_tokens=12)).text)
        episode.metadata["said"] = said

    question = "<image>What colour is the image?"
    rows = [{"problem": question, "images": [Image.new("RGB", (200, 50), colour)]} for colour in ("red", "blue")]
    rows[0]["tools"] = []
    batch = yard.generate(rows, agent=agent, tools=[camera], sampling=Sampling(temperature=0, max_tokens=600))
    assert [sample.error for sample in batch] == [None, None]
    gap, said = tiny_vision.worst_gap(folder, batch), [sample.metadata["said"] for sample in batch]
    print(f"images: {said}, within {gap:.1e}")
    assert gap < 1e-3 and "red" in said[0][0].lower() and [len(s.segments[0].images) for s in batch] == [1, 2]
