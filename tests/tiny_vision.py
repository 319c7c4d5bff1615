"""Vision models with random weights, small enough to build in a test."""

import numpy as np
import transformers
from PIL import Image

import tiny

TEXT = tiny.GROUPED | {"vocab_size": 340, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
TEXT |= {"initializer_range": 0.2}
EYE = tiny.SHAPE | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 1}
TEMPLATE = (  # like many, it reads only lists of parts
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (3, 3, 3), np.uint8)).resize(size)


def _idefics3(tokenizer):
    """An image is tiles of embeddings, with other tokens between them."""
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    shapes = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": EYE, "pad_token_id": 0}
    return processor, transformers.Idefics3Config(**shapes, image_token_id=processor.image_token_id), "<image>"


def _gemma3(tokenizer):
    """An image's tokens all attend to each other."""
    marks = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = type(tokenizer).from_pretrained(tokenizer.name_or_path, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=EYE, mm_tokens_per_image=4, **ids)
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4), config, "<boi>"


def save(folder, kind):
    import torch

    tiny.save_tokenizer(folder)
    processor, config, mark = {"idefics3": _idefics3, "gemma3": _gemma3}[kind](
        transformers.AutoTokenizer.from_pretrained(folder)
    )
    processor.tokenizer.chat_template = processor.chat_template = TEMPLATE.replace("MARK", mark)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "projection" in name or "proj.weight" in name:
            torch.nn.init.normal_(weight, std=0.2)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    return str(folder)


def worst_gap(folder, batch, temperature=1.0):
    """Between the recorded logprobs and a trainer's forward pass over `to_tensors()`."""
    import torch

    tensors = batch.to_tensors()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    names = ("input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "token_type_ids")
    with torch.no_grad():
        logits = model(**{name: tensors[name] for name in names if name in tensors}).logits[:, :-1] / temperature
    expected = logits.log_softmax(-1).gather(2, tensors["input_ids"][:, 1:, None])[..., 0]
    assert tensors["response_mask"].sum() == sum(sample.generated_tokens for sample in batch) > 0
    return float(((expected - tensors["logprobs"][:, 1:]) * tensors["response_mask"][:, 1:]).abs().max())
