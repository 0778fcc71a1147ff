"""Self-contained HTML reports."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from PIL import Image
from skimage.measure import find_contours

from monai_apps import __version__
from monai_apps.io.files import atomic_write

REPORT_FILE_NAME = "report.html"
PAGE_DIRECTORY_NAME = "report_pages"
ENTRIES_PER_PAGE = 50


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def create_svg_polylines(mask: np.ndarray, step: int = 1) -> list[str]:
    """Return each contour of `mask` as an SVG `points` attribute, in pixels.

    Args:
        mask: Values from 0 to 1, shape (H, W). Contours are traced at 0.5.
        step: The stride over each contour's vertices.
    """
    contours = find_contours(np.pad(mask.astype(np.float32), 1), 0.5)
    return [" ".join(f"{x:.1f},{y:.1f}" for y, x in contour[::step] - 0.5) for contour in contours]


def write_html_report(output_directory: Path, template_path: Path, **context: Any) -> None:
    """Render a template that extends `page.html` to `report.html`. The values of `context` are escaped."""
    _render_page(output_directory / REPORT_FILE_NAME, _load_template(template_path), context)


def write_paginated_report(
    output_directory: Path,
    template_path: Path,
    entries: Sequence[Any],
    load_entry: Callable[[Any], Any],
    **context: Any,
) -> None:
    """Write the first page of `entries` to `report.html`, and the others to `report_pages/N.html`.

    Args:
        output_directory: Receives the pages.
        template_path: A template that extends `page.html`. It receives one page's `entries`.
        entries: The keys of the entries, in display order.
        load_entry: Converts a key to the template's entry. Only one page's entries are in memory at a time.
        **context: Additional template variables.
    """
    template, starts = _load_template(template_path), range(0, len(entries), ENTRIES_PER_PAGE)
    names = [
        REPORT_FILE_NAME,
        *(f"{PAGE_DIRECTORY_NAME}/{number + 1}.html" for number in range(1, len(starts))),
    ]
    for start, page_name in zip(starts, names, strict=False):
        page_entries = list(map(load_entry, entries[start : start + ENTRIES_PER_PAGE]))
        links = ["" if name == page_name else "../" * bool(start) + name for name in names]
        paging = {
            "links": links,
            "first": start + 1,
            "last": start + len(page_entries),
            "total": len(entries),
        }
        _render_page(
            output_directory / page_name, template, context | {"entries": page_entries, "paging": paging}
        )


def _load_template(path: Path) -> Template:
    loader = FileSystemLoader([path.parent, Path(__file__).parent])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template(path.name)


def _render_page(path: Path, template: Template, context: dict[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        html = template.render(version=__version__, **context)
        temporary_path.write_text(html, encoding="utf-8", errors="replace")
