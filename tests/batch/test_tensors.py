import pytest
import torch
from transformers import AutoModelForCausalLM

from rollyard import Sampling, Yard


@pytest.fixture(scope="module")
def batch(model):
    async def agent(episode):
        await episode.generate(max_tokens=2 + episode.sample)
        episode.reset([7, 8, 9]) if episode.row == 2 else episode.append_tokens([5, 6])
        await episode.generate(max_tokens=3)
        return episode.sample or None

    with Yard(model=model) as yard:
        return yard.generate([[3, 4], [3, 10**6], [5] * 9], n=2, agent=agent, sampling=Sampling(ignore_eos=True))


@pytest.mark.parametrize("packed", [False, True])
def test_a_forward_pass_over_the_tensors_gives_their_logprobs(model, batch, packed):
    tensors = batch.to_tensors(packed=packed)
    inputs = {name: tensors[name] for name in ("input_ids", "position_ids", "attention_mask") if name in tensors}
    logits = AutoModelForCausalLM.from_pretrained(model)(**inputs, use_cache=False).logits[:, :-1]
    expected = logits.log_softmax(-1).gather(2, tensors["input_ids"][:, 1:, None])[..., 0]
    mask = tensors["response_mask"]
    torch.testing.assert_close(expected * mask[:, 1:], tensors["logprobs"][:, 1:], atol=1e-3, rtol=0)
    assert mask.sum() == 22 and torch.equal(tensors["versions"] == 0, mask == 1)
    assert tensors["input_ids"].shape == ((1, 56) if packed else (8, 12))
    assert not packed or tensors["cu_seqlens"].tolist() == [0, 9, 19, 20, 21, 32, 38, 50, 56]


def test_rows_name_their_group_and_sample_and_a_failure_has_no_reward(batch):
    tensors = {name: tensor.tolist() for name, tensor in batch.to_tensors(pad_token_id=9).items()}
    assert (tensors["group_ids"], tensors["sample_ids"]) == ([0, 0, 1, 1, 2, 2, 2, 2], [0, 1, 2, 3, 4, 4, 5, 5])
    assert tensors["rewards"] == tensors["reward_mask"] == [0, 1, 0, 0, 0, 0, 1, 1]
    assert tensors["input_ids"][2] == [9] * 12 and not any(tensors["response_mask"][2])
