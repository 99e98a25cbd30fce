"""The routes: static files and the API, for same-origin requests only."""

import asyncio
import re
import tomllib
from importlib.resources import files
from pathlib import PurePath

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from truedag.api.model import examples
from truedag.errors import TruedagError
from truedag.explore.handlers import HANDLERS
from truedag.explore.requests import MAX_REQUEST_BYTES, PRACTICE_SIZES, Request
from truedag.explore.serializers import serialize_errors
from truedag.explore.worker_pool import WorkerPool

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CLIENT_CLOSED_REQUEST = 499
# Any port is accepted, since a tunnel may change it. Other host names indicate DNS rebinding.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?", re.IGNORECASE)
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(name: str, text: str, pool: WorkerPool) -> ASGIApp:
    """Create the application for the spec `text`. Files are read here, never on a request."""
    documents = ((key, example, tomllib.loads(example)) for key, example in examples().items())
    gallery = [
        {"name": key, "text": example, "title": toml["title"], "lesson": toml["description"]}
        for key, example, toml in documents
    ]
    start = {
        "spec": {"name": name, "text": text},
        "examples": gallery,
        "practiceSizes": PRACTICE_SIZES,
    }
    static_responses = {
        "/" + file.name.removesuffix("index.html"): Response(
            file.read_bytes(), headers=SECURITY_HEADERS, media_type=media_type
        )
        for file in files("truedag.explore").joinpath("page").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    } | {"/api/start": JSONResponse(start, headers=SECURITY_HEADERS)}

    async def dispatch_request(http: HttpRequest) -> Response:
        try:
            request = await _parse_request(http)
            job = asyncio.create_task(pool.run_job(http.url.path.removeprefix("/api/"), request))
            # After the body, the only possible ASGI message is http.disconnect.
            disconnect = asyncio.ensure_future(http.receive())
            await asyncio.wait((job, disconnect), return_when=asyncio.FIRST_COMPLETED)
            disconnect.cancel()
            if job.cancel():
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            return Response(job.result(), headers=SECURITY_HEADERS, media_type="application/json")
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        except TruedagError as error:
            return JSONResponse(serialize_errors(error), headers=SECURITY_HEADERS)

    routes = [Route(path, response, methods=["GET"]) for path, response in static_responses.items()]
    routes += [Route(f"/api/{name}", dispatch_request, methods=["POST"]) for name in HANDLERS]
    app = Starlette(routes=routes)
    forbidden = PlainTextResponse("Cross-origin requests are forbidden.", 403, SECURITY_HEADERS)

    async def check_origin(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if _is_same_origin(scope) else forbidden)(scope, receive, send)

    return check_origin


def _is_same_origin(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host, origin = headers.get("host", ""), headers.get("origin")
    # External links may lead to index.html, which contains no user data.
    is_index = scope["method"] == "GET" and scope["path"] == "/"
    is_own_site = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    # A browser sends Origin with every POST.
    is_own_origin = origin == f"http://{host}" if origin else scope["method"] in ("GET", "HEAD")
    return bool(_LOOPBACK.fullmatch(host)) and (is_index or (is_own_site and is_own_origin))


async def _parse_request(http: HttpRequest) -> Request:
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            message = f"the spec is over the page's limit of {MAX_REQUEST_BYTES:,} bytes"
            raise HTTPException(413, message, SECURITY_HEADERS)
    try:
        return Request.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "the request"
        raise HTTPException(400, f"{location}: {first['msg']}", SECURITY_HEADERS) from None
