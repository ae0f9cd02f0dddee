"""Speech beside its own tenant's other work in the front."""

import asyncio
import os

import httpx

from headway.api.app import create_app
from headway.config import build_config
from headway.service.service import Service
from headway.tasks.registry import TASKS
from tests.server_process import PATIENT_MS, TIMEOUT_S
from tests.voices import save_voice


def test_speech_does_not_wait_for_its_own_tenant_s_long_step(tmp_path):
    async def run():
        service = Service(build_config(config), TASKS)
        await service.load()
        context, caller = service.open("/tokenize"), service.tenants.named("a")
        context.identify(caller)
        stuck = asyncio.create_task(context.in_helper(pipe.read_text))
        transport, key = (
            httpx.ASGITransport(create_app(service, None)),
            {"authorization": "Bearer a"},
        )
        try:
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
                speech = http.post("/v1/audio/speech", json={"input": "Hello."}, headers=key)
                return (await asyncio.wait_for(speech, TIMEOUT_S)).status_code
        finally:
            await asyncio.to_thread(pipe.write_text, "")
            await stuck
            await service.close()

    os.mkfifo(pipe := tmp_path / "pipe")
    save_voice(voice := tmp_path / "voice.onnx")
    config = {
        "server": {"state_dir": tmp_path},
        "models": {"voice": {"source": str(voice)}},
        "tiers": {"interactive": {"max_queue_ms": PATIENT_MS}},
        "tenants": {"a": {"keys": ["a"], "tier": "interactive"}},
    }
    assert asyncio.run(run()) == 200
