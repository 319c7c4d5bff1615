"""Weight updates of vLLM, over HTTP or in process."""

import contextlib
import dataclasses
from abc import abstractmethod
from typing import Any
from urllib.parse import urlencode

from rollyard.engines.base import Output
from rollyard.engines.control import Bucket, Receiver, ReceiverTraits, Rendezvous
from rollyard.engines.http import Connection, WrongRoute
from rollyard.engines.wire import engine_errors
from rollyard.errors import Failed, Refused, SetupError, Unavailable


class VllmControl(Receiver):
    """The steps of an update, as calls of vLLM's routes. A subclass says how a route is called."""

    def __init__(self) -> None:
        self._joined = False

    @abstractmethod
    async def _call(self, route: str, **fields: Any) -> None: ...

    @abstractmethod
    async def _is_paused(self) -> bool: ...

    def can_freeze(self, out: Output) -> bool:
        """Return whether tokens arrive one by one. With --stream-interval they do not, and no route says so."""
        return 2 <= len(out.tokens) < 1.5 * out.bursts

    async def pause(self, flush: bool) -> None:
        await self._call("pause", mode="keep", clear_cache=flush)

    async def load(self, folder: str, label: str) -> None:
        await self._call("collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
        await self._set_label(label)

    async def resume(self) -> None:
        await self._call("resume")

    async def sleep(self, discard: bool) -> None:
        await self._call("sleep", level=2 if discard else 1, mode="keep")

    async def wake(self, weights_only: bool) -> None:
        await self._call("wake_up", tags=["weights"] if weights_only else [])

    async def join(self, group: Rendezvous, rank: int) -> None:
        if self._joined:
            await self._call("shutdown_weight_transfer_engine")
        await self._call("init_weight_transfer_engine", init_info=group.init_fields(rank))
        self._joined = True

    async def begin(self, broadcast: bool) -> None:
        if not broadcast:
            await self._call("init_weight_transfer_engine", init_info={})
        await self._call("start_weight_update")

    async def receive(self, bucket: Bucket) -> None:
        names, dtypes, shapes = bucket.columns()
        info = {"names": names, "dtype_names": dtypes, "shapes": shapes}
        if not bucket.group:
            info["ipc_handles_pickled"] = bucket.handles
        await self._call("update_weights", update_info=info)

    async def end(self, label: str) -> None:
        await self._call("finish_weight_update")
        await self._set_label(label)

    async def _set_label(self, label: str) -> None:
        """Set the label, and check that it did not land on an engine that has restarted with its initial weights."""
        await self._call("update_weight_version", new_version=label)
        if not await self._is_paused():
            raise Failed("was restarted or resumed during the update")


class VllmHttpControl(VllmControl):
    """Calls the routes of a server, which has them only in its development mode."""

    _IN_QUERY = ("pause", "sleep", "wake_up")

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._traits: ReceiverTraits | None = None
        self.on_cpu = False  # there, vLLM keeps a packed copy of the output layer

    async def label(self) -> str | None:
        return (await self._connection.get("/weight_info")).get("weight_version")

    async def traits(self) -> ReceiverTraits:
        if self._traits is None:
            if await self.label() is None:
                raise SetupError("has no routes for weights: start it with VLLM_SERVER_DEV_MODE=1")
            workers = (await self._connection.get("/get_world_size")).get("world_size", 1)
            config = None
            with contextlib.suppress(Unavailable):  # it gathers a report of its machine first, which can be slow
                config = (await self._connection.get("/server_info?config_format=json")).get("vllm_config")
            dtype = config.get("model_config", {}).get("dtype") if isinstance(config, dict) else None
            self._traits = ReceiverTraits(protocol="vllm", host=self._connection.host, dtype=dtype, workers=workers)
        return dataclasses.replace(self._traits, copies_ties=self.on_cpu)

    async def _is_paused(self) -> bool:
        return bool((await self._connection.get("/is_paused")).get("is_paused", True))

    async def _call(self, route: str, **fields: Any) -> None:
        if route in self._IN_QUERY:
            query = {name: str(value).lower() if isinstance(value, bool) else value for name, value in fields.items()}
            route, fields = f"{route}?{urlencode(query, doseq=True)}".rstrip("?"), {}
        try:
            await self._connection.call(f"/{route}", fields, timeout_s=None)
        except WrongRoute as error:
            raise Refused(f"{error}; start it with VLLM_SERVER_DEV_MODE=1") from error
        except Refused as error:  # vLLM answers 400 to any ValueError, also one from half way through a load
            raise Failed(str(error)) from error


class VllmInProcessControl(VllmControl):
    """Calls the methods of an `AsyncLLM` that the server's routes would call."""

    def __init__(self, llm: Any) -> None:
        super().__init__()
        self._llm = llm

    async def label(self) -> str | None:
        return await self._llm.get_weight_version()  # type: ignore[no-any-return]

    async def traits(self) -> ReceiverTraits:
        config = self._llm.vllm_config
        workers = config.parallel_config.world_size_across_dp
        on_cpu = config.device_config.device_type == "cpu"
        return ReceiverTraits(
            protocol="vllm", dtype=str(config.model_config.dtype), workers=workers, copies_ties=on_cpu
        )

    async def _is_paused(self) -> bool:
        return bool(await self._llm.is_paused())

    async def _call(self, route: str, **fields: Any) -> None:
        with engine_errors(f"failed in {route}"):
            if route.endswith(("weight_transfer_engine", "weight_update", "update_weights")):
                await self._llm.collective_rpc(route, kwargs=fields)
            else:
                method = f"{route}_generation" if route in ("pause", "resume") else route
                await getattr(self._llm, method)(**{name: value for name, value in fields.items() if value != []})
