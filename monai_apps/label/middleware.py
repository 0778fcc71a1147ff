"""Middleware that rejects cross-site and oversized requests."""

import re
from collections.abc import Sequence
from ipaddress import ip_address

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BODY_BYTES = 2**31

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_PAGE_PATH = re.compile(r"/|.*/review/?")


class RequestFilter:
    """ASGI middleware. The server has no authentication, so other web pages must not be able to use it.

    Args:
        app: The application.
        address: The IP address that the server listens on.
        allowed_origins: Other origins that may send requests.
    """

    def __init__(self, app: ASGIApp, address: str, allowed_origins: Sequence[str]) -> None:
        self.app = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)  # for bodies without Content-Length
        self.address, self.allowed_origins = address, allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._get_rejection(Request(scope)) if scope["type"] == "http" else None
        handler = JSONResponse({"detail": rejection[1]}, rejection[0]) if rejection else self.app
        await handler(scope, receive, send)

    def _get_rejection(self, request: Request) -> tuple[int, str] | None:
        headers, path, hostname = request.headers, request.scope["path"], request.url.hostname
        if (size := int(headers.get("content-length", 0))) > MAX_BODY_BYTES:
            return 413, f"The request body has {size:,} bytes. Expected at most {MAX_BODY_BYTES:,}."
        if ".." in path.split("/") or "\\" in path:
            return 403, "The URL path must not contain '..' or a backslash."
        # DNS rebinding would make another site's pages same-origin.
        if ip_address(self.address).is_loopback and hostname not in (*_LOOPBACK_NAMES, self.address):
            return 403, f"The Host header is {hostname!r}. Expected localhost."
        if origin := headers.get("origin"):
            is_allowed = origin in self.allowed_origins or origin.partition("://")[2] == headers.get("host")
        else:
            # Image and frame requests have no Origin header. Any site may link to the review page.
            is_link = headers.get("sec-fetch-dest") == "document" and _PAGE_PATH.fullmatch(path)
            is_allowed = bool(is_link) or headers.get("sec-fetch-site") not in ("cross-site", "same-site")
        return None if is_allowed else (403, "Cross-site request. Add its origin with --allow-origin.")
