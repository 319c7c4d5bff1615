"""Weight updates of SGLang, over HTTP or in process."""

import contextlib
from abc import abstractmethod
from typing import Any

from rollyard.engines.base import Output
from rollyard.engines.control import Bucket, Receiver, ReceiverTraits, Rendezvous
from rollyard.engines.http import Connection, Forbidden
from rollyard.engines.wire import engine_errors
from rollyard.errors import Failed, Refused, RollyardError


class SglangControl(Receiver):
    """The steps of an update, as calls of SGLang's routes. A subclass says how a route is called."""

    def __init__(self, host: str | None = None) -> None:
        self.server: dict[str, Any] = {}  # the settings that the engine reports
        self._host = host
        self._group: str | None = None
        self._flush = self._in_session = False
        self._released: list[str] = []

    @abstractmethod
    async def _call(self, route: str, **fields: Any) -> None: ...

    async def traits(self) -> ReceiverTraits:
        workers = (self.server.get("tp_size") or 1) * (self.server.get("pp_size") or 1)
        dtype = None if self.server.get("dtype") == "auto" else self.server.get("dtype")
        return ReceiverTraits(protocol="sglang", host=self._host, dtype=dtype, workers=workers)

    def can_freeze(self, out: Output) -> bool:
        """Return False if steps overlap: one that began before a pause is read after it, and gets the new label."""
        server = self.server
        sequential = server.get("disable_overlap_schedule", True) and (server.get("pp_size") or 1) == 1
        return bool(sequential and server.get("stream_interval", 1) == 1)

    async def pause(self, flush: bool) -> None:
        self._flush = flush
        await self._call("pause_generation", mode="retract" if flush else "in_place")
        if self._in_session:  # an update broke off, and no other is allowed until that one has ended
            self._in_session = False
            with contextlib.suppress(RollyardError):
                await self._call("end_weight_update")

    async def load(self, folder: str, label: str) -> None:
        await self._call("update_weights_from_disk", model_path=folder, weight_version=label, flush_cache=self._flush)

    async def resume(self) -> None:
        await self._call("continue_generation", torch_empty_cache=False)

    async def sleep(self, discard: bool) -> None:
        """Release the weights only if they may be lost, or have a backup on the host."""
        await self.pause(flush=True)
        self._released = ["kv_cache", "cuda_graph"]
        if discard or self.server.get("enable_weights_cpu_backup"):
            self._released.append("weights")
        await self._call("release_memory_occupation", tags=self._released)

    async def wake(self, weights_only: bool) -> None:
        if tags := [tag for tag in self._released if tag == "weights" or not weights_only]:
            self._released = [tag for tag in self._released if tag not in tags]
            await self._call("resume_memory_occupation", tags=tags)

    async def join(self, group: Rendezvous, rank: int) -> None:
        if self._group:
            with contextlib.suppress(RollyardError):
                await self._call("destroy_weights_update_group", group_name=self._group)
        self._group = group.name
        fields = group.init_fields(rank)
        await self._call("init_weights_update_group", **fields, group_name=group.name, backend=group.backend)

    async def begin(self, broadcast: bool) -> None:
        self._in_session = True
        await self._call("begin_weight_update")

    async def receive(self, bucket: Bucket) -> None:
        flush, self._flush = self._flush, False
        if bucket.group:
            names, dtypes, shapes = bucket.columns()
            fields = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": bucket.group}
            await self._call("update_weights_from_distributed", **fields, flush_cache=flush)
        else:
            copies = [bucket.handles] * (await self.traits()).workers
            await self._call("update_weights_from_tensor", serialized_named_tensors=copies, flush_cache=flush)

    async def end(self, label: str) -> None:
        """Set the label first. A server that has restarted accepts a label, but then refuses to end the session."""
        await self._call("update_weight_version", new_version=label, abort_all_requests=False)
        self._in_session = False
        await self._call("end_weight_update")


class SglangHttpControl(SglangControl):
    """Calls the admin routes of a server."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.host)
        self._connection = connection

    async def label(self) -> str | None:
        return (await model_info(self._connection)).get("weight_version")

    async def _call(self, route: str, **fields: Any) -> None:
        try:
            await self._connection.call(f"/{route}", fields, timeout_s=None, admin=True)
        except Forbidden as error:
            remedy = "start it with --admin-api-key KEY, and set ROLLYARD_ADMIN_KEY to that key"
            raise Refused(f"does not allow /{route}: {remedy}") from error
        except Refused as error:  # a 400 can come from half way through a load
            raise Failed(str(error)) from error


class SglangInProcessControl(SglangControl):
    """Calls the methods of a tokenizer manager that the server's routes would call."""

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._manager = manager

    async def label(self) -> str | None:
        return self._manager.config_value("weight_version")  # type: ignore[no-any-return]

    async def _call(self, route: str, **fields: Any) -> None:
        from sglang.srt.managers import io_struct

        kind = "UpdateWeightFromDisk" if route == "update_weights_from_disk" else route.title().replace("_", "")
        with engine_errors(f"failed in {route}"):
            result = await getattr(self._manager, route)(getattr(io_struct, f"{kind}ReqInput")(**fields))
        if isinstance(result, tuple) and not result[0]:
            raise Failed(f"failed in {route}: {result[1]}")


async def model_info(connection: Connection) -> dict[str, Any]:
    """Return the server's model info. It is empty unless the server is SGLang or the embedded one."""
    found = await connection.get("/model_info") or await connection.get("/get_model_info")
    return found if "model_path" in found else {}
