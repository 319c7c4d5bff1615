"""Sends verl's requests through llm-d's gateway, for the scheduler `llmd-serving`."""

import secrets
import time
import uuid
from typing import Any

from rollyard.engines.base import Output, Request
from rollyard.engines.gateway import Gateway
from rollyard.errors import InputError, Refused, RollyardError, SetupError
from rollyard.fleet.broker import Broker
from rollyard.integrations.verl.messages import VerlSettings
from rollyard.types import Sampling, as_tokens


class GatewayRelay:
    def __init__(self, broker: Broker, settings: VerlSettings) -> None:
        assert broker.llmd
        self._broker, self._session, self._settings = broker, broker.llmd, settings
        self._gateway = Gateway(broker.llmd.config.address, None)

    async def generate(self, ids: list[int], params: dict[str, Any]) -> dict[str, Any] | None:
        """Return the fields of verl's `TokenOutput`, or None if the request is to go straight to a replica."""
        settings, fields = self._settings, (self._settings.relay_defaults or {}) | params
        wants_logprobs, budget = fields.pop("logprobs", False), fields.pop("max_new_tokens", None)
        budget = budget or min(settings.response_length, settings.prompt_length + settings.response_length - len(ids))
        if not (infos := {replica.engine: replica.info for replica in self._broker.serving if replica.info}):
            raise SetupError("no replica answers at its HTTP address, where llm-d's gateway would reach it")
        room = min(info.context_tokens or 2**31 for info in infos.values()) - len(ids)
        try:
            sampling = Sampling().replace(
                **fields | {"max_tokens": max(min(fields.get("max_tokens", budget), room), 1)}
            )
        except InputError:  # a setting that only the engine's own interface has
            return None
        self._gateway.set_replicas(list(infos))
        while await self._session.is_usable():
            request = Request(
                id=uuid.uuid4().hex,
                prompt=as_tokens(ids),
                sampling=sampling,
                max_tokens=sampling.max_tokens,
                sample_seed=sampling.seed or secrets.randbits(48),
            )
            began, out = time.monotonic(), Output()
            try:
                await self._gateway.generate(request, out)
            except Refused:  # verl's own server says why
                return None
            except RollyardError as error:
                self._session.record_failure(str(error), began)
                continue
            self._session.record_success()
            return {
                "token_ids": out.tokens.tolist(),
                "log_probs": out.logprobs.tolist() if wants_logprobs else None,
                "stop_reason": "aborted" if out.finish == "abort" else "completed",
                "extra_fields": {"num_cached_tokens": out.cached_tokens},
            }
        return None
