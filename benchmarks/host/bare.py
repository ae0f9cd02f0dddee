"""The yardstick: one Starlette route under uvicorn, with Headway's event loop and HTTP parser.

The route reads its body as JSON, and answers with a small JSON object. There is no middleware
beyond Starlette's own, and no access log.
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


async def embed(request):
    body = await request.json()
    return JSONResponse({"object": "list", "model": body["model"], "chars": len(body["input"])})


async def health(request):
    return JSONResponse({})


if __name__ == "__main__":
    routes = [Route("/v1/embeddings", embed, methods=["POST"]), Route("/health", health)]
    uvicorn.run(
        Starlette(routes=routes),
        host="127.0.0.1",
        port=int(sys.argv[-1]),
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
