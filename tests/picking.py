"""Stand-ins for llm-d: a picker that answers as its source does, and a gateway. Both read the endpoints file."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import yaml
from aiohttp import web
from envoy.service.ext_proc.v3 import external_processor_pb2 as messages
from envoy.service.ext_proc.v3 import external_processor_pb2_grpc as services

from fake import Fake


def listed(path, role=None):
    entries = yaml.safe_load(path.read_text())["endpoints"]
    assert all(isinstance(entry["port"], str) for entry in entries)
    return [
        f"{e['address']}:{e['port']}"
        for e in entries
        if e["labels"].get("llm-d.ai/role", "decode") == (role or "decode")
    ]


class Picker(services.ExternalProcessorServicer):
    """An Endpoint Picker that takes the file's last replica, unless `answer` is an address, a status or "nothing"."""

    def __init__(self, endpoints):
        self.endpoints, self.answer, self.asked, self.reports, self.port = endpoints, None, [], [], 0
        self.in_flight = set()
        self.start()

    def start(self):
        self._server, self._closed = grpc.server(ThreadPoolExecutor(64)), threading.Event()
        services.add_ExternalProcessorServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()

    def close(self):
        self._closed.set()
        self._server.stop(0).wait()

    def setting(self, options=""):
        return f"llmd-picker://127.0.0.1:{self.port}?endpoints={self.endpoints}&{options}"

    def Process(self, requests, context):
        headers = {header.key: header.raw_value.decode() for header in next(requests).request_headers.headers.headers}
        body = b""
        for message in requests:
            body += message.request_body.body
            if message.request_body.end_of_stream:
                break
        assert headers[":path"] == "/inference/v1/generate" and int(headers["content-length"]) == len(body)
        self.asked.append(json.loads(body))
        if self.answer == "nothing":
            self._closed.wait()
            return
        if isinstance(self.answer, int):
            yield messages.ProcessingResponse(immediate_response={"status": {"code": self.answer}, "body": b"no pods"})
            return
        chosen = {"x-gateway-destination-endpoint": self.answer or listed(self.endpoints)[-1]}
        if (prefillers := listed(self.endpoints, "prefill")) and len(self.asked[-1]["token_ids"]) >= 16:
            chosen["x-prefiller-host-port"] = prefillers[-1]
        changes = [{"header": {"key": key, "raw_value": value.encode()}} for key, value in (chosen | headers).items()]
        self.in_flight.add(headers["x-request-id"])
        try:
            yield messages.ProcessingResponse(
                request_headers={"response": {"header_mutation": {"set_headers": changes}}}
            )
            echo = {"streamed_response": {"body": body, "end_of_stream": True}}
            yield messages.ProcessingResponse(request_body={"response": {"body_mutation": echo}})
            opening, ending = requests
            assert ending.response_body.end_of_stream
            status = opening.response_headers.headers.headers[0].raw_value
            self.reports.append((int(status), json.loads(ending.response_body.body)["usage"]))
        finally:
            self.in_flight.discard(headers["x-request-id"])


class Gateway(Fake):
    """A gateway that passes each request to the file's next decode replica, unless it has a `status` to answer with."""

    def __init__(self, endpoints):
        self.endpoints, self.status, self.paths, self._round_robin = endpoints, None, [], itertools.count()
        super().__init__()

    def setting(self, options=""):
        return f"llmd-serving://127.0.0.1:{self.port}?endpoints={self.endpoints}&{options}"

    async def _handle(self, request):
        self.paths.append(request.path)
        if self.status or not (addresses := listed(self.endpoints)):
            return web.Response(status=self.status or 503, text="no healthy upstream")
        url, response = (
            f"http://{addresses[next(self._round_robin) % len(addresses)]}{request.path}",
            web.StreamResponse(),
        )
        try:
            async with aiohttp.ClientSession() as http, http.post(url, data=await request.read()) as upstream:
                response.set_status(upstream.status)
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
        except aiohttp.ClientError:
            if not response.prepared:
                return web.Response(status=503, text="upstream connect error")
            request.transport.abort()
        return response
