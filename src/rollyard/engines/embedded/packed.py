"""The fast runner: prefills and decodes of all sequences in one forward pass, over a shared pool of KV."""

from collections import deque
from typing import Any

import numpy as np
import torch

from rollyard.engines.embedded.attention import Family, Pool, Step
from rollyard.engines.embedded.sequence import Sequence
from rollyard.engines.embedded.slots import Slots

FAMILY = 8  # each member also computes scores for the others' tails, which is cheap only up to about here
QUERIES = 512  # for each attention call of a prefill, which bounds its mask


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window. Raises for a model whose tokens depend on more than plain causal attention."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    # These scale positions by the longest in the batch, so one sequence would change another.
    rope = str(getattr(config, "rope_parameters", ""))
    if set(kinds) - {"full_attention", "sliding_attention"} or "dynamic" in rope or "longrope" in rope:
        raise NotImplementedError("this model's layers are not all plain attention")
    if "local" in (getattr(config, "attention_layers", None) or ()) or hasattr(config, "index_topk"):
        raise NotImplementedError("this model's attention is sparse")
    return [window if kind == "sliding_attention" else None for kind in kinds]


class PackedRunner:
    """Sequences run oldest first. When the pool is full the youngest gives its slots back, and goes on later."""

    def __init__(self, model: Any, kv_tokens: int, step_tokens: int, max_sequences: int) -> None:
        self._model, self._step_tokens, self._max_sequences = model, step_tokens, max_sequences
        self.kv_tokens: int | None = kv_tokens
        self.pool = Pool(kv_tokens, layer_windows(model.config.get_text_config()))
        self._routers = [module for name, module in model.named_modules() if name.endswith(".experts")]
        self._experts: torch.Tensor | None = None
        self.reset()

    def reset(self) -> None:
        self._slots = Slots(self.pool.capacity)
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._slots.release(sequence.slots)

    def counts(self) -> tuple[int, int, float | None]:
        return len(self._running), len(self._waiting), self._slots.used / self._slots.capacity

    def routed_experts(self, sequence: Sequence) -> np.ndarray | None:
        return None if self._experts is None else self._experts[sequence.slots].cpu().numpy()

    def step(self) -> tuple[list[Sequence], torch.Tensor]:
        work = self._plan()
        tokens, positions, writes = [], [], []  # type: list[int], list[int], list[int]
        families: list[Family] = []
        decoding: dict[int, list[tuple[int, Sequence]]] = {}
        ready, last_rows = [], []
        for sequence, targets in work:
            row, end = len(tokens), len(sequence.slots)
            start = end - len(targets)
            tokens += sequence.tokens[start:end]
            positions += range(start, end)
            writes += targets
            if len(targets) == 1:
                shared = min(len(sequence.request.prompt), end)
                decoding.setdefault(sequence.slots[shared - 1], []).append((row, sequence))
            else:
                families += (
                    _prefill(sequence, row - start, at, min(at + QUERIES, end)) for at in range(start, end, QUERIES)
                )
            if end == len(sequence.tokens):
                ready.append(sequence)
                last_rows.append(len(tokens) - 1)
        for members in decoding.values():
            families += (_decode(members[at : at + FAMILY]) for at in range(0, len(members), FAMILY))
        return ready, self._forward(tokens, positions, writes, families, last_rows)

    def _plan(self) -> list[tuple[Sequence, list[int]]]:
        """Each sequence that computes in this step, and the slots to which its new tokens' KV goes."""
        slots, running, work = self._slots, self._running, []  # type: Slots, list[Sequence], list[tuple[Sequence, list[int]]]
        budget, tight = self._step_tokens, False
        while budget > 0:
            if len(work) == len(running) and (tight or not self._admit()):
                break
            sequence = running[len(work)]
            salt, held, tokens = sequence.request.cache_salt, sequence.slots, sequence.tokens
            slots.match(salt, held, tokens, len(tokens) - 1)  # the last token is always computed, for its logits
            count = min(len(tokens) - len(held), budget)
            if count > slots.room:
                youngest, tight = running.pop(), True
                slots.release(youngest.slots)
                self._waiting.appendleft(youngest)
                continue
            work.append(
                (sequence, [slots.extend(salt, held, token) for token in tokens[len(held) : len(held) + count]])
            )
            budget -= count
        return work

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) >= self._max_sequences:
            return False
        sequence = self._waiting[0]
        self._slots.match(sequence.request.cache_salt, sequence.slots, sequence.tokens, len(sequence.tokens) - 1)
        # Leave the others room for a few steps, or the newcomer would be turned out again at once.
        if len(sequence.tokens) - len(sequence.slots) + 16 * len(self._running) > self._slots.room:
            self._slots.release(sequence.slots)
            return False
        if sequence.cached is None:
            sequence.cached = len(sequence.slots)
        self._running.append(self._waiting.popleft())
        return True

    def _forward(
        self, tokens: list[int], positions: list[int], writes: list[int], families: list[Family], last_rows: list[int]
    ) -> torch.Tensor:
        device = self._model.device
        routed: list[torch.Tensor] = []

        def record(module: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            tensors = (item for item in (*args, *keywords.values()) if isinstance(item, torch.Tensor))
            routed.extend(item.reshape(len(tokens), -1) for item in tensors if not item.is_floating_point())

        hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in self._routers]
        try:
            logits = self._model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.tensor([positions], device=device),
                logits_to_keep=torch.tensor(last_rows or [0], device=device),
                use_cache=False,
                rollyard_step=Step(self.pool, writes, families, device),
            ).logits[0]
        finally:
            for hook in hooks:
                hook.remove()
        if routed:
            experts = torch.stack(routed, 1).to(torch.int16)
            if self._experts is None:
                self._experts = experts.new_empty(self.pool.capacity + 1, *experts.shape[1:])
            self._experts[writes] = experts
        return logits[: len(last_rows)]  # type: ignore[no-any-return]


def _prefill(sequence: Sequence, row_offset: int, start: int, end: int) -> Family:
    positions = list(range(start, end))
    return Family(
        [row_offset + at for at in positions], positions, sequence.slots[:end], np.arange(end), np.full(end, -1)
    )


def _decode(members: list[tuple[int, Sequence]]) -> Family:
    first = members[0][1]
    shared = min(len(first.request.prompt), len(first.slots))
    slots, positions, owners = first.slots[:shared], [np.arange(shared)], [np.full(shared, -1)]
    for index, (_, sequence) in enumerate(members):
        slots += sequence.slots[shared:]
        positions.append(np.arange(shared, len(sequence.slots)))
        owners.append(np.full(len(sequence.slots) - shared, index))
    ends = [len(sequence.slots) - 1 for _, sequence in members]
    return Family([row for row, _ in members], ends, slots, np.concatenate(positions), np.concatenate(owners))
