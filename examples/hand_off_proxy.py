#!/usr/bin/env python
"""An OpenAI-compatible proxy for disaggregated prefill: one vLLM prefills each prompt, and another decodes it.

    examples/hand_off_proxy.py --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200

docs/guides/several-nodes.md shows how to start the two engines. The proxy listens on loopback, and forwards the
Authorization header.
"""

import argparse
import logging

import aiohttp
from aiohttp import web

ONE_TOKEN = {"max_tokens": 1, "max_completion_tokens": None, "min_tokens": 0, "stream": False, "stream_options": None}
PREFILL_TIMEOUT = aiohttp.ClientTimeout(total=600, connect=5)


async def prefill(session, url, body, headers):
    """Have the producer prefill the request, and return the `kv_transfer_params` to pass to the consumer.

    If the producer fails, the result is empty, and the consumer does the prefill itself.
    """
    params = (body.get("kv_transfer_params") or {}) | {"do_remote_decode": True}
    asked = {name: value for name, value in (body | ONE_TOKEN).items() if value is not None}
    try:
        async with session.post(
            url, json=asked | {"kv_transfer_params": params}, headers=headers, timeout=PREFILL_TIMEOUT
        ) as reply:
            reply.raise_for_status()
            return (await reply.json()).get("kv_transfer_params") or {}
    except (aiohttp.ClientError, TimeoutError) as error:
        logging.warning("the producer failed: %s", error)
        return {}


async def make_app(producer, consumer):
    """Return an app that sends each completion to the producer first, and then streams the consumer's reply."""
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=5), connector=aiohttp.TCPConnector(limit=0))

    async def forward(request):
        headers = {name: request.headers[name] for name in ("Authorization",) if name in request.headers}
        body = None
        if request.method == "POST":
            try:
                body = await request.json()
                handed = await prefill(session, producer + request.path, body, headers)
            except (ValueError, TypeError, AttributeError):
                return web.json_response({"error": "the body must be a JSON object"}, status=400)
            body["kv_transfer_params"] = (body.get("kv_transfer_params") or {}) | handed
        try:
            reply = await session.request(request.method, consumer + request.path, json=body, headers=headers)
        except aiohttp.ClientError as error:
            return web.json_response({"error": f"the consumer failed: {error}"}, status=502)
        async with reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    app = web.Application(client_max_size=64 << 20)
    app.add_routes([web.post("/v1/completions", forward), web.post("/v1/chat/completions", forward)])
    app.add_routes([web.get("/v1/models", forward)])
    app.on_cleanup.append(lambda _: session.close())
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prefill", required=True, help="the producer's URL")
    parser.add_argument("--decode", required=True, help="the consumer's URL")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    web.run_app(make_app(options.prefill.rstrip("/"), options.decode.rstrip("/")), host="127.0.0.1", port=options.port)
