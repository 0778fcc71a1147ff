"""Server start-up."""

import logging
import os
import socket
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from monai_apps import breast, lung
from monai_apps.errors import ConfigError, wrap_errors
from monai_apps.io.files import PathLike
from monai_apps.io.signals import exit_on_termination_signals
from monai_apps.label.model_registry import get_mtime_ns, get_trained_model_path

logger = logging.getLogger(__name__)


def serve(
    studies: PathLike,
    output_dir: PathLike | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    lung_model: PathLike | None = None,
    breast_model: PathLike | None = None,
    allow_origin: Sequence[str] = (),
    device: str = "auto",
) -> None:
    """Serve both models to a browser and 3D Slicer until interrupted.

    Args:
        studies: A directory of scans and images, or a DICOMweb URL.
        output_dir: For labels and trained models. Defaults to `studies`, or to `monai-label` for a PACS.
        host: The address to listen on. There is no authentication.
        port: The TCP port.
        lung_model: The lung model to serve until a training in this run promotes another. Defaults to the
            model last promoted in `output_dir`, else the shipped one.
        breast_model: The breast model to serve, with the same default.
        allow_origin: Other web origins that may send requests.
        device: `auto`, `cpu` or `cuda:N`, for inference and training.
    """
    if find_spec("monailabel") is None:
        raise ConfigError("MONAI Label is not installed. Run `make label`, or see docs/monai-label.md.")
    source = str(studies)
    if is_pacs := source.startswith(("http://", "https://")):
        source = _move_credentials_to_environment(source)
    elif Path(source).is_dir():
        source = str(Path(source).resolve())
    else:
        raise ConfigError(f"--studies {source}: no such directory. Expected a directory or a DICOMweb URL.")
    output_directory = Path(output_dir or ("monai-label" if is_pacs else source)).resolve()
    conf: dict[str, Any] = {"output_directory": str(output_directory), "is_pacs": is_pacs, "device": device}
    for bundle, path in ((lung.BUNDLE, lung_model), (breast.BUNDLE, breast_model)):
        if path:
            trained_path = get_trained_model_path(output_directory, bundle)
            conf[bundle] = [str(Path(path).resolve()), get_mtime_ns(trained_path)]
            if trained_path.exists():
                logger.warning("Serving %s as requested, instead of the trained %s", path, trained_path)
    from monai_apps.label import compat  # MONAI Label reads the credentials on import

    with exit_on_termination_signals(), compat.create_upload_directory() as upload_directory:
        compat.configure_monai_label(source, conf | {"uploads": upload_directory})
        _run_server(host, port, [origin.rstrip("/") for origin in allow_origin])


def _move_credentials_to_environment(url: str) -> str:
    """Return `url` without credentials, because URLs appear in error messages."""
    parts = urlsplit(url)
    if parts.username:
        os.environ["MONAI_LABEL_DICOMWEB_USERNAME"] = unquote(parts.username)
        os.environ["MONAI_LABEL_DICOMWEB_PASSWORD"] = unquote(parts.password or "")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")


def _run_server(host: str, port: int, allowed_origins: Sequence[str]) -> None:
    import uvicorn
    from monailabel.config import settings
    from monailabel.interfaces.utils.app import app_instance
    from monailabel.utils.async_tasks.task import AsyncTask

    from monai_apps.label.compat import ThreadPerRequest
    from monai_apps.label.middleware import RequestFilter
    from monai_apps.label.routes import create_api

    with wrap_errors(f"{host}:{port}", "cannot be bound", "Choose another --host or --port."):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    address, port = listener.getsockname()[:2]
    api = RequestFilter(ThreadPerRequest(create_api(allowed_origins)), address, allowed_origins)
    app_instance().on_init_complete()  # an invalid model or an unreachable PACS fails here, before serving
    if not ip_address(address).is_loopback:
        logger.warning("No authentication: anyone who can reach %s can read and change the studies", host)
    hostname = "localhost" if ip_address(address).is_unspecified else f"[{host}]" if ":" in host else host
    url = f"http://{hostname}:{port}{settings.MONAI_LABEL_API_STR}"
    logger.info("The review page is at %s/review/\nFor 3D Slicer, MONAI Label is at %s", url, url)
    # A slice request acquires the GIL dozens of times, each after this interval while a series is being read.
    sys.setswitchinterval(0.001)
    try:
        uvicorn.Server(uvicorn.Config(api, log_level="warning")).run([listener])
    finally:
        AsyncTask.stop("train")
