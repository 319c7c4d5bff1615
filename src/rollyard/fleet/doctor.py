"""Everything that can be found out about some replicas without giving them work."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollyard.engines import probes
from rollyard.engines.base import Engine, Finding, Info
from rollyard.errors import RollyardError
from rollyard.fleet import checks


@dataclass(slots=True)
class Diagnosis:
    engine: Engine
    info: Info | None = None
    findings: list[Finding] = field(default_factory=list)


async def examine(engines: Sequence[Engine], temperature: float | None) -> list[Diagnosis]:
    """Without a temperature, logprobs must be right for any."""
    try:
        found = await asyncio.gather(*(_one(engine, temperature) for engine in engines))
        if ready := [diagnosis for diagnosis in found if diagnosis.info]:
            differences, _ = await checks.check_models([(d.engine, d.info) for d in ready if d.info], probe=True)
            for diagnosis, difference in zip(ready, differences, strict=True):
                diagnosis.findings += [difference] if difference else []
        return found
    finally:
        await asyncio.gather(*(engine.close() for engine in engines))


async def _one(engine: Engine, temperature: float | None) -> Diagnosis:
    try:
        info = await engine.start()
        load = await engine.load()
    except RollyardError as error:
        return Diagnosis(engine, findings=[Finding("error", str(error))])
    findings = list(info.findings)
    if load.paused:
        return Diagnosis(
            engine, info, [*findings, Finding("error", "is paused, and takes no requests until it is resumed")]
        )
    out = await probes.first_token(engine)
    follows = await probes.follows_temperature(engine) if out else None
    if follows is None:
        findings.append(Finding("note", "did not answer the probes clearly, so its logprobs are unchecked"))
    elif not follows:
        findings.append(checks.raw_logprobs(info, temperature))
    if out and out.cached_tokens is None:
        findings.append(Finding("note", f"does not report cache hits; {info.cached_remedy}"))
    return Diagnosis(engine, info, findings)
