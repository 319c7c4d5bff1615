"""SGLang's steps for a weight update, over HTTP or in process."""

import contextlib
from abc import abstractmethod
from typing import Any

from rollyard.engines.base import Output
from rollyard.engines.control import Bucket, Receiver, ReceiverTraits, Rendezvous
from rollyard.engines.http import Connection, Forbidden
from rollyard.errors import Failed, Refused, RollyardError, describe


class SglangControl(Receiver):
    def __init__(self) -> None:
        self.server: dict[str, Any] = {}  # its own account of its settings
        self._group: str | None = None
        self._flush = self._in_session = False
        self._released: list[str] = []

    @abstractmethod
    async def _call(self, route: str, **fields: Any) -> None: ...

    def _traits(self, host: str | None) -> ReceiverTraits:
        workers, dtype = (self.server.get("tp_size") or 1) * (self.server.get("pp_size") or 1), self.server.get("dtype")
        return ReceiverTraits(protocol="sglang", host=host, dtype=None if dtype == "auto" else dtype, workers=workers)

    def can_freeze(self, out: Output) -> bool:
        """With overlapped steps, one that was launched before a pause is read after it, and gets the new label."""
        server = self.server
        plain = server.get("disable_overlap_schedule", True) and (server.get("pp_size") or 1) == 1
        return bool(plain and server.get("stream_interval", 1) == 1)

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
        """Without a backup on the host, to release the weights is to lose them."""
        await self.pause(flush=True)
        weights = ["weights"] * bool(discard or self.server.get("enable_weights_cpu_backup"))
        self._released = ["kv_cache", "cuda_graph", *weights]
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
        place = {"master_address": group.address, "master_port": group.port, "rank_offset": rank}
        await self._call(
            "init_weights_update_group", **place, world_size=group.size, group_name=group.name, backend=group.backend
        )

    async def begin(self, broadcast: bool) -> None:
        self._in_session = True
        await self._call("begin_weight_update")

    async def receive(self, bucket: Bucket) -> None:
        flush, self._flush = self._flush, False
        if bucket.group:
            names, dtypes, shapes = map(list, zip(*bucket.specs, strict=True))
            fields = {"names": names, "dtypes": dtypes, "shapes": list(map(list, shapes)), "group_name": bucket.group}
            await self._call("update_weights_from_distributed", **fields, flush_cache=flush)
        else:
            copies = [bucket.handles] * self._traits(None).workers
            await self._call("update_weights_from_tensor", serialized_named_tensors=copies, flush_cache=flush)

    async def end(self, label: str) -> None:
        """The label comes first, since a server that has restarted takes that, and refuses to end a session."""
        await self._call("update_weight_version", new_version=label, abort_all_requests=False)
        self._in_session = False
        await self._call("end_weight_update")


class SglangRoutes(SglangControl):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._http = connection

    async def label(self) -> str | None:
        return (await model_info(self._http)).get("weight_version")

    async def traits(self) -> ReceiverTraits:
        return self._traits(self._http.host)

    async def _call(self, route: str, **fields: Any) -> None:
        try:
            await self._http.call(f"/{route}", fields, timeout_s=None, admin=True)
        except Forbidden as error:
            how = "start it with --admin-api-key KEY, and set ROLLYARD_ADMIN_KEY to that key"
            raise Refused(f"does not allow /{route}: {how}") from error
        except Refused as error:  # a 400 can come from half way through a load
            raise Failed(str(error)) from error


class SglangCalls(SglangControl):
    """The routes' own methods on a tokenizer manager."""

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._manager = manager

    async def label(self) -> str | None:
        return self._manager.config_value("weight_version")  # type: ignore[no-any-return]

    async def traits(self) -> ReceiverTraits:
        return self._traits(None)

    async def _call(self, route: str, **fields: Any) -> None:
        from sglang.srt.managers import io_struct

        kind = "UpdateWeightFromDisk" if route == "update_weights_from_disk" else route.title().replace("_", "")
        try:
            result = await getattr(self._manager, route)(getattr(io_struct, f"{kind}ReqInput")(**fields))
        except Exception as error:
            raise Failed(f"failed in {route} with {describe(error)}") from error
        if isinstance(result, tuple) and not result[0]:
            raise Failed(f"failed in {route}: {result[1]}")


async def model_info(connection: Connection) -> dict[str, Any]:
    """Empty unless the server is SGLang."""
    found = await connection.get("/model_info") or await connection.get("/get_model_info")
    return found if "model_path" in found else {}
