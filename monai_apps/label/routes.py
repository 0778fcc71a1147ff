"""The FastAPI application: MONAI Label's endpoints, the review page, and error responses."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from monailabel.config import settings
from monailabel.interfaces.exception import MONAILabelException
from monailabel.interfaces.utils.app import app_instance

from monai_apps.errors import Refusal, format_error_message
from monai_apps.label import compat
from monai_apps.label.datastore.datastore import LabelConflictError
from monai_apps.label.encoding import decode_surrogates
from monai_apps.label.review import routes as review_routes

router = APIRouter()

_log_lines: deque[str] = deque(maxlen=2000)


class _LogBufferHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _log_lines.append(decode_surrogates(self.format(record)))


def create_api(allowed_origins: Sequence[str]) -> FastAPI:
    """Return the application, and start recording log messages for `/logs/`."""
    api = FastAPI(title="monai-apps", docs_url=None, redoc_url=None)
    for included in (router, review_routes.router, *compat.UPSTREAM_ROUTERS):
        api.include_router(
            included, prefix=settings.MONAI_LABEL_API_STR, dependencies=[Depends(compat.validate_request)]
        )
    api.add_middleware(
        CORSMiddleware,
        allow_origins=allowed_origins,
        allow_credentials=True,
        allow_methods=["*"],
        allow_headers=["*"],
    )
    for error_type in (Refusal, MONAILabelException):
        api.add_exception_handler(error_type, _create_error_response)
    handler = _LogBufferHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    training_logger = logging.getLogger("task_train")  # the subprocess's output: too verbose for the terminal
    training_logger.setLevel(logging.INFO)
    training_logger.propagate = False
    for logger in (logging.getLogger("monai_apps"), training_logger):
        logger.addHandler(handler)
    return api


@router.get("/info/")
def get_info() -> dict[str, Any]:
    """Return the app description, with current study counts."""
    app_instance().datastore().refresh()
    return app_instance().info()


@router.get("/datastore/")
def get_datastore(output: compat.datastore.ResultType | None = None) -> Any:
    """Return the current studies and labels, in the format that `output` selects."""
    app_instance().datastore().refresh()
    return compat.datastore.datastore(output)


@router.get("/logs/")
def get_logs(lines: int = 300) -> Response:
    """Return the latest log messages of the server and of trainings."""
    return PlainTextResponse("\n".join(list(_log_lines)[-lines:]) + "\n")


@router.get("/", include_in_schema=False)
def redirect_to_review() -> Response:
    """Redirect to the review page."""
    return RedirectResponse("review/")


def _create_error_response(_: Request, error: Exception) -> Response:
    content = {"detail": decode_surrogates(format_error_message(error) or getattr(error, "msg", ""))}
    if isinstance(error, LabelConflictError):
        return JSONResponse(content | {"version": error.version}, 409)
    return JSONResponse(content, 422)
