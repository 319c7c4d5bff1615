"""A `rollout_func` for `GRPOTrainer`."""

import functools
import inspect
import itertools
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollyard.engines.base import Engine
from rollyard.errors import InputError, RollyardError
from rollyard.rollout.config import Settings
from rollyard.seeds import mix
from rollyard.types import Sample, Sampling
from rollyard.yard.blocking import Yard
from rollyard.yard.shared import SharedYard

log = logging.getLogger("rollyard")
ERROR = "rollout_error"
_OWN = Settings.__annotations__.keys() - {"n", "sampling", "reward", "limit"}


class Rollouts:
    """It takes the keywords of `Yard`, and those of `generate` that are about agents and tools.

    `update` has keywords for `update_weights`. The sampling is the trainer's.
    """

    def __init__(
        self, engines: Sequence[str | Engine] | str = (), *, update: Mapping[str, Any] | None = None, **settings: Any
    ) -> None:
        self._engines, self._update = engines, dict(update or {})
        self._call = {name: settings.pop(name) for name in _OWN & settings.keys()}
        if unknown := settings.keys() - inspect.signature(Yard).parameters.keys():
            raise InputError(f"Rollouts has no setting {min(unknown)!r}; sampling and rewards are the trainer's")
        self._settings, self._calls = settings, itertools.count()
        self._yard: Yard | SharedYard | None = None
        self._synced_step: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        yard, step = self._yard or self._start(trainer), trainer.state.global_step
        if step != self._synced_step:
            yard.update_weights(trainer.model, **self._update)
            self._synced_step = step
        shares = [prompts]
        if isinstance(yard, SharedYard):  # a group may be spread over the ranks
            from accelerate.utils import gather_object

            shares = gather_object(shares)
        first = sum(map(len, shares[: trainer.accelerator.process_index]))
        sampling = _sampling(trainer).replace(seed=mix(trainer.args.seed, step, next(self._calls)))
        # They come already repeated. Equal prompts are one group to the schedule, and each row has its own seed.
        rows = [{"prompt": prompt} for share in shares for prompt in share]
        everyone = yard.generate(rows, sampling=sampling, **self._call).samples
        if failed := [sample.error for sample in everyone if sample.error]:
            if len(failed) == len(everyone):
                raise RollyardError(f"all {len(failed)} samples failed: {failed[0]}")
            log.warning("%d of %d samples failed, and get no reward: %s", len(failed), len(everyone), failed[0])
        if any(len(sample.segments) > 1 for sample in everyone):
            raise InputError("TRL has one sequence for each sample, so an agent may not rewrite its context")
        pad = getattr(trainer.processing_class, "tokenizer", trainer.processing_class).pad_token_id or 0
        columns = [_columns(sample, pad) for sample in everyone[first : first + len(prompts)]]
        return {name: [row[name] for row in columns] for name in columns[0]}

    def close(self) -> None:
        yard, self._yard, self._synced_step = self._yard, None, None
        if yard:
            yard.close()

    def _start(self, trainer: Any) -> Yard | SharedYard:
        if trainer.tools or trainer.use_vllm:
            raise InputError("rollyard generates and calls the tools: give tools= to Rollouts, and leave use_vllm off")
        if (
            getattr(trainer, "is_deepspeed_enabled", False)
            and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
        ):
            raise InputError("rollyard cannot gather DeepSpeed's stage 3 shards: use FSDP, or a lower stage")
        settings, kind = (
            {"model": trainer.model.config.name_or_path},
            SharedYard if trainer.accelerator.num_processes > 1 else Yard,
        )
        if source := _template(trainer):
            self._template = tempfile.NamedTemporaryFile("w", suffix=".jinja", encoding="utf-8")  # noqa: SIM115
            print(source, end="", file=self._template, flush=True)
            settings["chat_template"] = self._template.name
        self._yard = kind(self._engines, **settings | self._settings)
        trainer.reward_funcs = list(map(_sparing_failures, trainer.reward_funcs))
        return self._yard


def _sampling(trainer: Any) -> Sampling:
    args = trainer.args
    sampling = Sampling(
        max_tokens=args.max_completion_length or 2**31 - 1,
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k or 0,
        min_p=args.min_p or 0,
        repetition_penalty=args.repetition_penalty,
        stop_token_ids=[token for token in trainer.eos_token_ids if token is not None],
    )
    return sampling.replace(**args.generation_kwargs or {})


def _template(trainer: Any) -> str | None:
    """The trainer's own, with its `chat_template_kwargs` set at its start."""
    source = getattr(trainer, "chat_template", None) or trainer.processing_class.chat_template
    variables = (trainer.args.chat_template_kwargs or {}).items()
    opening = "".join(f"{{% set {name} = {value!r} %}}" for name, value in variables)
    return opening + source if isinstance(source, str) else None


def _columns(sample: Sample, pad: int) -> dict[str, Any]:
    """A failed sample is one token that no loss counts."""
    part, failed = sample.segments[0], sample.error is not None
    return {
        "prompt_ids": [pad] if failed and not len(part.prompt_ids) else part.prompt_ids.tolist(),
        "completion_ids": [pad] if failed else part.response_ids.tolist(),
        "logprobs": [0.0] if failed else part.logprobs.tolist(),
        "env_mask": [0] if failed else part.response_mask.tolist(),
        "rollout_messages": part.messages,
        "rollout_reward": sample.reward,
        ERROR: sample.error,
    }


def _sparing_failures(reward: Any) -> Any:
    """TRL leaves a sample out of its group's baseline if every reward says None."""
    if hasattr(reward, "spares_failures") or hasattr(reward, "forward"):
        return reward

    def spared(scores: Sequence[Any], columns: Mapping[str, Any]) -> list[Any]:
        return [None if error else score for score, error in zip(scores, columns[ERROR], strict=True)]

    def plain(**columns: Any) -> list[Any]:
        return spared(reward(**columns), columns)

    async def awaited(**columns: Any) -> list[Any]:
        return spared(await reward(**columns), columns)

    from trl.trainer.utils import is_async_callable

    chosen: Callable[..., Any] = awaited if is_async_callable(reward) else plain
    vars(functools.update_wrapper(chosen, reward, updated=()))["spares_failures"] = True
    return chosen
