"""One update from the trainer's side: what the source is, and which way it goes. It runs in the trainer's thread."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.engines.control import UpdatePlan
from rollyard.errors import InputError, require
from rollyard.weights.update import Update, UpdateOptions

if TYPE_CHECKING:
    from rollyard.weights.transport import TensorTransport

log = logging.getLogger("rollyard")
Step = Callable[..., Future[Any]]  # starts a method of the fleet's `Updates`, given its name and its arguments


class WeightSender:
    def __init__(self, model: str | None, trust_remote_code: bool) -> None:
        self._model, self._trust = model, trust_remote_code
        self._carrier: TensorTransport | None = None
        self._lock = threading.Lock()

    def send(self, source: Any, shipment: UpdateOptions, step: Step) -> Update:
        with self._lock:
            began, survey = time.monotonic(), step("survey").result()
            version = survey.version + 1 if shipment.version is None else shipment.version
            if version < survey.version:
                log.warning("the weights go back from version %d to %d", survey.version, version)
            size = None
            if _goes_unread(source, survey) and shipment.transport in ("auto", "folder"):
                transport, path = "folder", os.path.expanduser(source)
                path = os.path.abspath(path) if os.path.exists(path) else path
                outcome = step("load", version, shipment.mode, path).result()
            else:
                transport = _choose(shipment, survey)
                outcome, size = self._tensors().carry(source, shipment, transport, version, survey, step)
            return Update(version, transport, time.monotonic() - began, size, outcome.paused_s, outcome.missed)

    def close(self) -> None:
        if self._carrier:
            self._carrier.close()

    def _tensors(self) -> "TensorTransport":
        if self._carrier is None:
            for package in ("torch", "transformers", "safetensors", "xxhash"):
                require(package, "Sending tensors", "local")
            from rollyard.weights.transport import TensorTransport

            self._carrier = TensorTransport(self._model, self._trust)
        return self._carrier


def _goes_unread(source: Any, survey: UpdatePlan) -> bool:
    """A checkpoint has a tied tensor under one name, so it is written again for an engine that needs them all."""
    if not isinstance(source, str | os.PathLike) or is_adapter(source):
        return False
    return not (survey.copies_ties and any(Path(source).expanduser().glob("*.safetensors")))


def is_adapter(source: Any) -> bool:
    """A folder with an adapter's config and no model's."""
    with contextlib.suppress(OSError, TypeError):
        folder = Path(source).expanduser()
        return (folder / "adapter_config.json").is_file() and not any(folder.glob("model*.safetensors"))
    return False


def _choose(shipment: UpdateOptions, survey: UpdatePlan) -> str:
    transport = shipment.transport
    if transport == "auto":
        here = all(target.traits.protocol == "embedded" for target in survey.targets)
        transport = "handles" if here and shipment.folder is None else "folder"
    if transport == "handles" or (transport == "folder" and shipment.folder is None):
        for target in survey.targets:
            if not _is_this_machine(target.traits.host):
                how = "pass folder= with a folder that both see, or transport='broadcast'"
                raise InputError(f"{target.name} is on another machine: {how}")
    return transport


def _is_this_machine(host: str | None) -> bool:
    for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            return True
    return False
