"""The HTTP server of the page. It listens on loopback, and every path starts with a random token."""

import errno
import secrets
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

import uvicorn
from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tschorus.errors import OUT_OF_MEMORY_MESSAGE, InputError
from tschorus.labelling.app.workspace import Workspace

_HOST = "127.0.0.1"
_RESPONSE_HEADERS = {
    # Plotly sets inline styles, and draws a heatmap as a data URL.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_OPERATIONS = (
    *("get_overview", "get_state", "get_view", "get_map"),
    *("add_class", "rename_class", "set_label", "accept_proposals", "undo_edit", "redo_edit"),
    *("suggest_cases", "find_similar", "find_suspects", "save_model"),
)


def _build_route(operation: Callable[..., Any]) -> Route:
    """Return a route that calls `operation` with the keyword arguments in the request's JSON body."""
    adapter: TypeAdapter[Any] = TypeAdapter(operation)  # type: ignore[arg-type]

    def call_operation(body: bytes) -> Response:
        try:
            return JSONResponse(adapter.validate_json(body or b"{}"))
        except (InputError, ValidationError) as error:
            return JSONResponse({"error": str(error)}, 400)
        except OSError as error:
            return JSONResponse({"error": f"{error.filename}: {error.strerror}."}, 500)
        except MemoryError:
            return JSONResponse({"error": OUT_OF_MEMORY_MESSAGE}, 500)

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(call_operation, await request.body())

    return Route(f"/api/{operation.__name__}", handle_request, methods=["POST"])


def _is_equal(text: str, secret: str) -> bool:
    return secrets.compare_digest(text.encode(), secret.encode())


def build_app(workspace: Workspace, token: str, launch_token: str | None = None) -> Starlette:
    """Serve the page at `/<token>/`. The path `/<launch_token>` redirects there, once."""

    async def check_token(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        nonlocal launch_token
        given_token = request.scope["path"].removeprefix("/").partition("/")[0]
        response: Response
        if _is_equal(given_token, token):
            response = await call_next(request)
        elif launch_token and _is_equal(given_token, launch_token):
            launch_token = None
            response = RedirectResponse(f"/{token}/")
        else:
            response = PlainTextResponse("The token is missing or wrong. Open the address in the terminal.", 403)
        response.headers.update(_RESPONSE_HEADERS)
        return response

    plotly_path = str(files("plotly") / "package_data" / "plotly.min.js")
    routes = [
        *(_build_route(getattr(workspace, name)) for name in _OPERATIONS),
        Route("/plotly.min.js", lambda request: FileResponse(plotly_path, media_type="text/javascript")),
        Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"]),
        Middleware(BaseHTTPMiddleware, dispatch=check_token),
    ]
    return Starlette(routes=[Mount(f"/{token}", routes=routes)], middleware=middleware)


class PageServer:
    """Binds `port` at once, so that `url` can be opened before `run` is called. Port 0 selects a free one."""

    def __init__(self, workspace: Workspace, port: int = 0) -> None:
        try:
            self._socket = socket.create_server((_HOST, port))
        except OSError as error:
            reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise InputError(f"Cannot listen on `port={port}`: {reason}.") from None
        token, launch_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        origin = f"http://{_HOST}:{self._socket.getsockname()[1]}"
        self.url = f"{origin}/{token}/"
        # Other users can read a browser's command line, so the browser is given an address that works only once.
        self.launch_url = f"{origin}/{launch_token}"
        app = build_app(workspace, token, launch_token)
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", proxy_headers=False))

    def run(self) -> None:
        """Serve until `stop` is called or the process is interrupted."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True
