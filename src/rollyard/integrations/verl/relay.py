"""verl's requests through llm-d's gateway."""

import secrets
import time
import uuid
from typing import Any

from rollyard.engines.base import Output, Request
from rollyard.engines.gateway import Gateway
from rollyard.errors import InputError, Refused, RollyardError, SetupError
from rollyard.fleet.broker import Broker
from rollyard.integrations.verl.news import Settings
from rollyard.types import Sampling, as_tokens


class Relay:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        assert broker.link
        self._broker, self._link, self._settings = broker, broker.link, settings
        self._gateway = Gateway(broker.link.setting.address, None)

    async def generate(self, ids: list[int], params: dict[str, Any]) -> dict[str, Any] | None:
        """The fields of verl's `TokenOutput`, or None if the request is to go straight to a replica."""
        settings, fields = self._settings, (self._settings.relayed or {}) | params
        wants_logprobs, usual = fields.pop("logprobs", False), fields.pop("max_new_tokens", None)
        usual = usual or min(settings.response_length, settings.prompt_length + settings.response_length - len(ids))
        if not (seats := [seat for seat in self._broker.seats if seat.up and seat.info]):
            raise SetupError("no replica answers at its HTTP address, where llm-d's gateway would reach it")
        room = min((seat.info.context_tokens or 2**31) for seat in seats if seat.info) - len(ids)
        try:
            sampling = Sampling().replace(**fields | {"max_tokens": max(min(fields.get("max_tokens", usual), room), 1)})
        except InputError:  # a setting that only the engine's own interface has
            return None
        self._gateway.front([seat.engine for seat in seats])
        while await self._link.is_usable():
            seed, began, out = sampling.seed or secrets.randbits(48), time.monotonic(), Output()
            try:
                await self._gateway.generate(
                    Request(uuid.uuid4().hex, as_tokens(ids), sampling, sampling.max_tokens, seed), out
                )
            except Refused:  # verl's own server says why
                return None
            except RollyardError as error:
                self._link.failed(str(error), began)
                continue
            self._link.worked()
            return {
                "token_ids": out.tokens.tolist(),
                "log_probs": out.logprobs.tolist() if wants_logprobs else None,
                "stop_reason": "aborted" if out.finish == "abort" else "completed",
                "extra_fields": {"num_cached_tokens": out.cached_tokens},
            }
        return None
