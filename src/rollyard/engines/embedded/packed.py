"""The fast runner: prefills and decodes of all sequences in one forward pass, over a shared pool of KV."""

import bisect
from collections import deque
from typing import Any

import numpy as np
import torch

from rollyard.engines.embedded.attention import Pool, Span, Step
from rollyard.engines.embedded.sequence import Sequence
from rollyard.engines.embedded.slots import Slots
from rollyard.engines.embedded.vision import VisionEncoder

PREAMBLE = 48  # tokens; a shorter shared start is not worth a span of its own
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

    def __init__(
        self, model: Any, kv_tokens: int, step_tokens: int, max_sequences: int, sight: VisionEncoder | None = None
    ) -> None:
        self._sight = sight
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

    def free(self) -> None:
        self.pool.layers.clear()
        self._experts = None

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
        prefills: list[Span] = []
        decoding: list[tuple[int, Sequence]] = []
        ready, last_rows = [], []
        for sequence, targets in work:
            row, end = len(tokens), len(sequence.slots)
            start = end - len(targets)
            tokens += sequence.tokens[start:end]
            positions += range(start, end)
            writes += targets
            if len(targets) == 1:
                decoding.append((row, sequence))
            for at in range(start, end, QUERIES) if len(targets) > 1 else ():
                chunk = list(range(at, min(at + QUERIES, end)))
                prefills.append(Span([row - start + i for i in chunk], chunk, sequence.slots[: chunk[-1] + 1], 0))
            if end == len(sequence.tokens):
                ready.append(sequence)
                last_rows.append(len(tokens) - 1)
        step = Step(self.pool, writes, prefills, _decode_spans(decoding, 0, 0), self._model.device)
        return ready, self._forward(self._inputs(tokens, work), positions, writes, step, last_rows)

    def _inputs(self, tokens: list[int], work: list[tuple[Sequence, list[int]]]) -> dict[str, torch.Tensor]:
        ids = torch.tensor([tokens], device=self._model.device)
        if not (self._sight and any(sequence.request.images for sequence, _ in work)):
            return {"input_ids": ids}
        embeddings, row = self._model.get_input_embeddings()(ids), 0
        for sequence, targets in work:
            self._sight.embed(embeddings[0, row : row + len(targets)], sequence, len(sequence.slots) - len(targets))
            row += len(targets)
        return {"inputs_embeds": embeddings}

    def _plan(self) -> list[tuple[Sequence, list[int]]]:
        """Each sequence that computes in this step, and the slots to which its new tokens' KV goes."""
        slots, running, work = self._slots, self._running, []  # type: Slots, list[Sequence], list[tuple[Sequence, list[int]]]
        budget, tight = self._step_tokens, False
        while budget > 0:
            if len(work) == len(running) and (tight or not self._admit()):
                break
            sequence = running[len(work)]
            salt, held, tokens = sequence.request.cache_salt, sequence.slots, sequence.keys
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
        self._slots.match(sequence.request.cache_salt, sequence.slots, sequence.keys, len(sequence.tokens) - 1)
        # Leave the others room for a few steps, or the newcomer would be turned out again at once.
        if len(sequence.tokens) - len(sequence.slots) + 16 * len(self._running) > self._slots.room:
            self._slots.release(sequence.slots)
            return False
        if sequence.cached is None:
            sequence.cached = len(sequence.slots)
        self._running.append(self._waiting.popleft())
        return True

    def _forward(
        self, inputs: dict[str, torch.Tensor], positions: list[int], writes: list[int], step: Step, last_rows: list[int]
    ) -> torch.Tensor:
        device = self._model.device
        routed: list[torch.Tensor] = []

        def record(module: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            tensors = (item for item in (*args, *keywords.values()) if isinstance(item, torch.Tensor))
            routed.extend(item.reshape(len(positions), -1) for item in tensors if not item.is_floating_point())

        hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in self._routers]
        try:
            logits = self._model(
                **inputs,
                position_ids=torch.tensor([positions], device=device),
                logits_to_keep=torch.tensor(last_rows or [0], device=device),
                use_cache=False,
                rollyard_step=step,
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


def _shared(lists: list[list[int]]) -> int:
    return bisect.bisect(
        range(min(map(len, lists))), False, key=lambda at: any(each[at] != lists[0][at] for each in lists)
    )


def _decode_spans(members: list[tuple[int, Sequence]], start: int, level: int) -> list[Span]:
    """Cover each member's context from `start` on. A slot stands for its whole prefix."""
    alike: dict[int, list[tuple[int, Sequence]]] = {}
    for row, sequence in members:
        if len(sequence.slots) > start:
            # Level 0 gathers those that share a preamble, level 1 those that share a prompt, and level 2 none.
            at = (PREAMBLE - 1, len(sequence.request.prompt) - 1, len(sequence.slots))[level]
            alike.setdefault(sequence.slots[at] if start <= at < len(sequence.slots) else ~row, []).append(
                (row, sequence)
            )
    spans = []
    for group in alike.values():
        if len(group) == 1 and level == 0:
            continue
        first, end = group[0][1].slots, _shared([sequence.slots for _, sequence in group])
        spans.append(
            Span([row for row, _ in group], [len(s.slots) - 1 for _, s in group], first[start:end], start, level)
        )
        spans += _decode_spans(group, end, level + 1) if len(group) > 1 else []
    if level == 0:
        spans += _decode_spans([group[0] for group in alike.values() if len(group) == 1], 0, 1)
    return spans
