"""The DICOMweb client, configured by MONAI Label's settings."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pydicom
import requests
from dicomweb_client import DICOMwebClient
from monailabel.config import settings
from requests.adapters import HTTPAdapter, Retry

from monai_apps.errors import Refusal, warn, wrap_errors
from monai_apps.label.datastore.entry import DETAIL_TAGS

# Includes every patient and study attribute that a SEG copies, so that a correction changes the signature.
_FIELDS = (
    "SeriesInstanceUID", "Modality", "NumberOfSeriesRelatedInstances", *DETAIL_TAGS, "IssuerOfPatientID",
    "PatientBirthDate", "PatientSex", "StudyID", "StudyTime", "StudyDescription", "AccessionNumber",
    "ReferringPhysicianName",
)  # fmt: skip
_TAGS = {name: f"{pydicom.tag.Tag(name):08X}" for name in _FIELDS}
_TIMEOUT_SECONDS = 120
_RETRY_WHILE_BUSY = Retry(
    total=5,
    connect=0,
    read=False,
    status_forcelist=(429, 503),
    allowed_methods=None,
    backoff_factor=0.25,
    retry_after_max=20,
    raise_on_status=False,
)


class PacsError(Refusal):
    """A PACS request failed, which implies nothing about the requested study."""


@contextmanager
def wrap_pacs_errors(source: str, problem: str, fix: str) -> Iterator[None]:
    """Convert any exception to a `PacsError`."""
    try:
        with wrap_errors(source, problem, fix):
            yield
    except Refusal as error:
        raise PacsError(error) from error


class DicomWebClient:
    """Searches, retrieves and stores, with retries on status 429 and 503."""

    def __init__(self, url: str) -> None:
        session = requests.Session()
        username = settings.MONAI_LABEL_DICOMWEB_USERNAME or settings.MONAI_LABEL_DATASTORE_USERNAME
        password = settings.MONAI_LABEL_DICOMWEB_PASSWORD or settings.MONAI_LABEL_DATASTORE_PASSWORD
        session.auth = (username, password) if username else None
        session.mount(url, HTTPAdapter(max_retries=_RETRY_WHILE_BUSY))
        self._last_response = threading.local()
        self._client = DICOMwebClient(
            url,
            session,
            settings.MONAI_LABEL_QIDO_PREFIX or None,
            settings.MONAI_LABEL_WADO_PREFIX or None,
            settings.MONAI_LABEL_STOW_PREFIX or None,
            callback=self._handle_response,
            chunk_size=2**27,  # a chunked request body cannot be retried
            timeout=_TIMEOUT_SECONDS,
        )
        self._client.set_http_retry_params(retry=False)  # its own retries ignore Retry-After

    def search_series(self, **filters: str) -> Iterator[dict[str, str]]:
        """Yield the CT and ultrasound series that match `filters`, and `warn` if the PACS omits some."""
        # MONAI Label's default filter would exclude ultrasound.
        if "MONAI_LABEL_DICOMWEB_SEARCH_FILTER" in settings.model_fields_set:
            filters = settings.MONAI_LABEL_DICOMWEB_SEARCH_FILTER | filters
        fix = "Check the DICOMweb URL in --studies, and its prefixes and credentials."
        with wrap_pacs_errors("The PACS", "the search failed", fix):
            for modality in [filters["Modality"]] if "Modality" in filters else ["CT", "US"]:
                yield from self._search_pages(filters | {"Modality": modality})

    def retrieve_series(self, study_uid: str, series_uid: str) -> Iterator[pydicom.Dataset]:
        """Yield a series in its stored transfer syntax, because transcoding can fail in the PACS."""
        return self._client.iter_series(study_uid, series_uid, (("application/dicom", "*"),))

    def store_instance(self, dataset: pydicom.Dataset) -> None:
        """Store `dataset`, or raise `PacsError` unless the response lists its UID as stored."""
        with wrap_pacs_errors("The PACS", "did not store the SEG", "Submit the label again later."):
            response = self._client.store_instances([dataset])
            for keyword in ("FailedSOPSequence", "OtherFailuresSequence"):
                for failure in response.get(keyword) or ():
                    raise ValueError(f"failure reason {failure.get('FailureReason')}")
            stored = response.get("ReferencedSOPSequence") or ()
            if dataset.SOPInstanceUID not in [item.get("ReferencedSOPInstanceUID") for item in stored]:
                raise ValueError("the response does not list it as stored; it may be a sign-in page")

    def _search_pages(self, filters: dict[str, Any]) -> Iterator[dict[str, str]]:
        """Request pages until one has no new series, because some archives ignore `offset`."""
        seen_uids: set[str] = set()
        offset, is_truncated = 0, False
        while True:
            results = self._client.search_for_series(offset=offset, fields=_FIELDS, search_filters=filters)
            page = {series.get("SeriesInstanceUID", ""): series for series in map(_parse_result, results)}
            if page.keys() == {""}:
                raise ValueError("the response is not a list of series")
            if page.keys() <= seen_uids:
                break
            is_truncated = self._last_response.is_truncated
            yield from (series for uid, series in page.items() if uid not in seen_uids)
            seen_uids.update(page)
            offset += len(results)
        if is_truncated:
            warn(
                f"The PACS truncated the search at {len(seen_uids):,} {filters['Modality']} series (Warning "
                "299), so the list is incomplete. Narrow it with MONAI_LABEL_DICOMWEB_SEARCH_FILTER."
            )

    def _handle_response(self, response: requests.Response, **_: Any) -> None:
        # Code 299 also reports unsupported matching options, which omit no page.
        warnings = re.findall(r"\b299\b((?:(?!\b299\b).)*)", response.headers.get("Warning", ""))
        self._last_response.is_truncated = any("not supported" not in text for text in warnings)
        if response.request.method == "POST":  # the client ignores a media type that has parameters
            response.headers["Content-Type"] = response.headers.get("Content-Type", "").split(";")[0].strip()


def _parse_result(result: dict[str, Any]) -> dict[str, str]:
    """Convert DICOM JSON to text by keyword. pydicom takes seconds for thousands of results."""
    values = {name: (result.get(tag, {}).get("Value") or [None])[0] for name, tag in _TAGS.items()}
    return {
        name: str(value.get("Alphabetic", "") if isinstance(value, dict) else value)
        for name, value in values.items()
        if value
    }
