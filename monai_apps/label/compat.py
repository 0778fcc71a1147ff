"""Every workaround for MONAI Label 0.8.5. Import its app class and endpoints only through this module."""

# ruff: noqa: E402
import sys

import pydicom.uid

# MONAI Label imports pydicom-seg, which imports a module that pydicom 3 merged into `pydicom.uid`.
sys.modules.setdefault("pydicom._storage_sopclass_uids", pydicom.uid)

import asyncio
import json
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request
from monailabel.config import settings
from monailabel.endpoints import activelearning, batch_infer, datastore, infer, session, train
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.utils.app import clear_cache
from monailabel.utils.sessions import SessionInfo, Sessions
from starlette.types import ASGIApp, Receive, Scope, Send

from monai_apps.errors import ConfigError, InputError
from monai_apps.label.encoding import parse_json_object

__all__ = ["MONAILabelApp"]

# Omitted: OHIF, which can show a scan with findings as clean; its PACS proxy, which drops the query string;
# whole-slide inference, which opens any path; and scoring and model upload, which no task implements.
UPSTREAM_ROUTERS = [
    module.router for module in (infer, batch_infer, train, activelearning, datastore, session)
]

_MAX_CONCURRENT_REQUESTS = 64
_SESSION_EXPIRY_SECONDS = 12 * 3600  # Slicer cannot renew an expired session


def configure_monai_label(studies: str, conf: dict[str, Any]) -> None:
    """Set MONAI Label's settings, in this process and for its training subprocesses.

    Raises:
        ConfigError: If authentication is enabled. Upstream rejects valid tokens with current PyJWT.
    """
    if settings.MONAI_LABEL_AUTH_ENABLE:
        raise ConfigError(
            "MONAI_LABEL_AUTH_ENABLE is true, but this server does not support MONAI Label's authentication. "
            "Unset it, and use an authenticating reverse proxy."
        )
    values = {
        "MONAI_LABEL_APP_DIR": str(Path(__file__).parent),
        "MONAI_LABEL_STUDIES": studies,
        "MONAI_LABEL_APP_CONF": conf,
        "MONAI_LABEL_SESSIONS": False,  # replaced by `SessionStore`
    }
    for name, value in values.items():
        setattr(settings, name, value)
        os.environ[name] = value if isinstance(value, str) else json.dumps(value)
    os.environ.setdefault("PYTHONPATH", "")  # the training thread raises KeyError without it
    os.environ["PYTHONSAFEPATH"] = "1"  # `python -m` would import from the working directory
    clear_cache()


@contextmanager
def create_upload_directory() -> Iterator[str]:
    """Redirect `tempfile`, where MONAI Label writes uploads, to a private directory that is then deleted."""
    previous_directory = tempfile.tempdir
    with tempfile.TemporaryDirectory(prefix="monai-apps-") as directory:
        tempfile.tempdir = directory
        try:
            yield directory
        finally:
            tempfile.tempdir = previous_directory


async def validate_request(request: Request) -> None:
    """Validate the JSON that upstream endpoints parse unchecked. This is a FastAPI dependency."""
    if "form" in request.headers.get("content-type", ""):
        for name, value in (await request.form()).items():
            if name in ("params", "info") and value:
                parse_json_object(str(value), name)
    elif body := await request.body():
        parse_json_object(body, "The request body")
        # Upstream copies these to a subprocess's environment. The endpoint receives this cached object.
        for name in ("bundle_path", "gpus"):
            (await request.json()).pop(name, None)


class AppOverrides(MONAILabelApp):
    """Corrects the parts of `MONAILabelApp` that do not depend on this app's tasks."""

    def on_init_complete(self) -> None:
        """Replace upstream's sessions, and their cleanup thread, which blocks process exit."""
        self._sessions = SessionStore(str(Path(self.conf["uploads"], "sessions")), _SESSION_EXPIRY_SECONDS)

    def info(self) -> dict[str, Any]:
        """Return the app description with the latest training first: Slicer shows only that one."""
        info = super().info()
        stats = sorted(info["train_stats"].items(), key=lambda item: item[1].get("start_ts", ""))
        return info | {"train_stats": dict(reversed(stats))}

    def batch_infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Run a model on the current studies. With `multi_gpu` and no GPU, upstream divides by zero."""
        self.datastore().refresh()
        return super().batch_infer(request | {"multi_gpu": False})

    def get_task(self, method: str, request: dict[str, Any]) -> Any:
        """Return the `infer`, `train` or `activelearning` task that `request` names."""
        tasks = {"infer": self._infers, "train": self._trainers, "activelearning": self._strategies}[method]
        key = "strategy" if method == "activelearning" else "model"
        if (name := str(request.get(key))) not in tasks:
            raise InputError(f"Unknown {key} {name!r}. Expected one of {', '.join(tasks)}.")
        return tasks[name]


class SessionStore(Sessions):
    """Volumes that Slicer uploads for inference only.

    Upstream uses a session id as a path, unpacks any archive, and substitutes a study for a missing session.
    """

    def add_session(self, data_file: str, expiry: int = 0, uncompress: bool = False, **_: Any) -> Any:
        """Store an upload, and delete expired sessions."""
        if uncompress:
            raise InputError("uncompress=true is not supported. Send the volume or its DICOM files.")
        for session_id, info in list(self.items()):
            if info.last_access_ts + info.expiry < time.time():
                self.remove_session(session_id)
        return super().add_session(data_file, expiry)

    def get_session(self, session_id: str, update_ts: bool = True, **_: Any) -> SessionInfo:
        """Return a session that this server created."""
        if session_id not in self:
            raise HTTPException(404, "The session has ended. Close the scene, and open the volume again.")
        return super().get_session(session_id, update_ts)


class ThreadPerRequest:
    """ASGI middleware. Upstream endpoints are coroutines that block, so each request gets a thread."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self._executor = app, ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or "/review/" in scope["path"]:
            return await self.app(scope, receive, send)
        loop = asyncio.get_running_loop()

        def bind_to_loop(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
            return lambda *args: asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*args), loop))

        async def handle_request() -> None:
            await self.app(scope, bind_to_loop(receive), bind_to_loop(send))

        await loop.run_in_executor(self._executor, lambda: asyncio.run(handle_request()))
