import base64
import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image

import families
import tiny_vision
from rollyard import Sampling, Yard
from rollyard.chat.chat import Chat, LazyChat
from rollyard.chat.images import from_png, to_png
from rollyard.store.output import read_records, write_output
from rollyard.store.records import flatten
from rollyard.tools import ToolResult
from scripted import ScriptedModel
from tiny_vision import picture

SHORT = Sampling(max_tokens=5, seed=3, ignore_eos=True, top_k=0)


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("models") / "tiny", "idefics3")


@pytest.fixture
def scripted_model(vision_model):
    return ScriptedModel(vision_model, transformers.AutoTokenizer.from_pretrained(vision_model))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def user_turn(*parts):
    return [{"role": "user", "content": parts[0] if len(parts) == 1 else list(parts)}]


def test_each_way_of_giving_an_image_has_the_processors_own_tokens(scripted_model, vision_model, tmp_path):
    png = encoded(picture(1))
    (tmp_path / "a.png").write_bytes(png)
    url, text = f"data:image/png;base64,{base64.b64encode(png).decode()}", {"type": "text", "text": "What?"}
    rows = [
        {"prompt": user_turn("<image>What?"), "images": [{"bytes": png, "path": None}], "data_source": "x"},
        {"problem": "<image>What?", "images": [picture(1)]},
        {"prompt": user_turn({"type": "image"}, text), "image": str(tmp_path / "a.png")},
        {"prompt": user_turn("What?"), "image": png},
        {"messages": user_turn({"type": "image_url", "image_url": {"url": url}}, text), "images": None},
    ]
    (tmp_path / "in.jsonl").write_text(json.dumps({"problem": "<image>What?", "images": ["a.png"]}))
    pq.write_table(pa.Table.from_pylist(rows[:1]), tmp_path / "in.parquet")
    samples = [
        sample
        for source in (rows, tmp_path / "in.jsonl", tmp_path / "in.parquet")
        for sample in scripted_model(["x"], source)
    ]
    processor = transformers.AutoProcessor.from_pretrained(vision_model)
    chat = processor.apply_chat_template(user_turn({"type": "image"}, text), add_generation_prompt=True, tokenize=False)
    (expected,) = processor(text=[chat], images=[[picture(1)]], add_special_tokens=False)["input_ids"]
    for sample in samples:
        (segment,) = sample.segments
        assert segment.prompt_ids.tolist() == list(expected) and not sample.metadata.keys() & {"image", "images"}
        assert from_png(segment.images[0]).tobytes() == picture(1).tobytes()
        assert segment.messages[0]["content"] == [{"type": "image"}, text]


def test_a_bad_image_fails_its_row_alone(scripted_model, fake, model, tokenizer):
    good = {"problem": "<image>?", "images": [picture(1)]}
    bad = {
        "2 images, and its messages have 1": {"images": [picture(1)] * 2},
        "1 images, and its messages have 0": {"problem": "?", "data_source": "x"},
        "none of PNG": {"images": [b"junk"]},
        "cannot be read": {"images": [encoded(picture(1, (300, 300)))[:200]]},
        "missing.png cannot be read": {"images": ["missing.png"]},
        "none is fetched": {"images": [f"{fake().url}/a.png"]},
        "images and token ids": {"prompt_token_ids": [1]},
        "videos": {"videos": ["a.mp4"]},
    }
    *failed, last = scripted_model(["x"], [*(good | change for change in bad.values()), good])
    assert last.error is None and all(why in sample.error for why, sample in zip(bad, failed, strict=True))
    assert "a model for text alone" in ScriptedModel(model, tokenizer)(["x"], [good])[0].error


def test_rotation_and_transparency_are_resolved_before_any_engine_sees_them():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert from_png(to_png(encoded(picture(1), "JPEG", exif=exif))).size == (24, 40)
    assert from_png(to_png(Image.new("RGBA", (1, 1), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_the_embedded_engine_agrees_with_a_forward_pass_over_the_tensors(tmp_path, kind):
    folder = tiny_vision.save(tmp_path, kind)

    async def agent(episode):
        await episode.generate(max_tokens=3)
        if episode.row:
            episode.append_messages(user_turn("And ", {"type": "image", "image": picture(episode.sample, (20, 50))}))
        await episode.generate(max_tokens=3)

    rows = [{"question": "No image."}, *({"problem": "A <image>?", "images": [picture(seed)]} for seed in (1, 2))]
    rows.append({"problem": "<image> or <image>?", "images": [picture(3), picture(1, (64, 64))]})
    with Yard(model=folder) as yard:
        batch = yard.generate(rows, n=2, agent=agent, sampling=SHORT.replace(max_tokens=300))
    assert [sample.error for sample in batch] == [None] * 8 and tiny_vision.worst_gap(folder, batch) < 1e-3
    assert batch.to_tensors()["image_counts"].tolist() == [0, 0, 2, 2, 2, 2, 3, 3]
    batch.samples[2].segments[0].images[0] = to_png(picture(9))
    assert tiny_vision.worst_gap(folder, batch) > 0.01, "the check must notice a wrong image"


def test_a_tool_can_return_an_image_and_the_budget_never_cuts_one_in_half(scripted_model, tmp_path):
    def zoom():
        return ToolResult("Here: <image>", [picture(5)])

    turns = [families.hermes([("zoom", {})]), "I see"]
    (sample,) = scripted_model(turns, tools=[zoom])
    (image,) = (request := scripted_model.engine.exchanges[1].request).images
    assert sample.segments[0].images == [image.png] and request.marked_ids.count(image.mark) == 1
    mask = sample.segments[0].response_mask[image.start - len(request.prompt) : image.end - len(request.prompt)]
    assert len(mask) == image.end - image.start > 0 and not mask.any()
    for name in ("o.parquet", "o.jsonl"):
        write_output(tmp_path / name, flatten(sample), {})
        assert list(read_records(tmp_path / name)) == flatten(sample)
    (cut,) = scripted_model(turns, tools=[zoom], max_tokens=image.end - len(request.prompt) - 2)
    assert (
        cut.finish_reason == "length" and not cut.segments[0].images and image.mark not in cut.segments[0].response_ids
    )


def test_a_sampled_image_token_is_an_error_and_the_tensors_stay_usable(scripted_model):
    (sample,) = scripted_model(["a<image>"], [{"problem": "<image>?", "images": [picture(1)]}])
    assert "sampled an image's token" in sample.error and "pixel_values" not in scripted_model.batch.to_tensors()
    with scripted_model.yard(["x"]) as yard:
        scripted_model.engine.script = lambda request, turn: scripted_model.encode("a" if request.images else "<image>")
        batch = yard.generate([{"problem": "<image>?", "images": [picture(1)]}, {"problem": "?"}])
    assert batch.samples[1].error is None and batch.to_tensors()["response_mask"].sum(1).tolist() == [1, 0]


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_server_gets_placeholders_and_images_and_must_expand_them_as_we_do(fake, vision_model, backend):
    rows, replica = [{"problem": "<image>?", "images": [picture(1)]}], fake(backend, model="tiny")
    processor = transformers.AutoProcessor.from_pretrained(vision_model)

    def expanding(**options):
        def expand(ids, pngs):
            images = [[from_png(png) for png in pngs]]
            return processor(text=[processor.decode(ids)], images=images, **options)["input_ids"][0]

        return expand

    with Yard([replica.url], model=vision_model) as yard:
        replica.expand = expanding()
        (good,) = yard.generate(rows, sampling=SHORT)
        replica.expand = expanding(do_image_splitting=False)
        (bad,) = yard.generate(rows, sampling=SHORT)
    assert good.error is None and replica.calls[0].context == good.segments[0].prompt_ids.tolist()
    assert "same image processor settings" in bad.error


def test_a_server_that_cannot_take_images_refuses_them(fake, vision_model):
    with Yard([fake(model="tiny", token_route=False).url], model=vision_model) as yard:
        (sample,) = yard.generate([{"problem": "<image>?", "images": [picture(1)]}])
    assert "takes no images: start it with --enable-scale-out" in sample.error


def test_a_lazy_chat_is_small_when_pickled_and_still_expands_images(vision_model):
    chat, png = Chat(str(vision_model)), to_png(picture(1))
    pickled = pickle.dumps(LazyChat(chat))
    copy = pickle.loads(pickled)
    assert len(pickled) < 1000 and copy.pad_token_id == chat.pad_token_id
    assert copy.vision.tokens(png).tolist() == chat.vision.tokens(png).tolist()
