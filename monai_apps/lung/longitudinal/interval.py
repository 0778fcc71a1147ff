"""The time between two scans, and whether their headers allow a comparison."""

import datetime

from monai_apps.errors import ConfigError, InputError, warn
from monai_apps.lung.readers.scan import Scan

# From the first CT scanners. Anonymizers may shift dates into the future, which preserves intervals.
_PLAUSIBLE_YEARS = range(1972, 2900)
_PLACEHOLDER_DATES = {datetime.date(year, 1, 1) for year in (1980, 1990, 2000, 2001)}
_MAX_INTERVAL_YEARS = 10


def determine_interval(prior: Scan, current: Scan, days: int | None, names: str) -> int | None:
    """Return the days from `prior` to `current`, or None if unknown. Warn about an implausible date.

    Args:
        prior: The earlier scan.
        current: The later scan.
        days: The user's value, which has priority over the DICOM dates.
        names: Identifies both scans in error messages.

    Raises:
        InputError: If the patient IDs differ, or `prior` is dated after `current`.
        ConfigError: If `days` is negative.
    """
    if prior.patient and current.patient and prior.patient.strip() != current.patient.strip():
        raise InputError(f"{names}: have different patient ids. Give two scans of one patient.")
    if days is not None and days < 0:
        raise ConfigError(
            f"--days is {days}. Give the earlier scan first, and the days from it to the later one."
        )
    prior_date, current_date = prior.study.date, current.study.date
    if not (prior_date and current_date):
        return days
    if problem := _describe_implausible_dates(prior_date, current_date):
        if days is None:
            warn(f"{problem}, so the interval is unknown and no category steps down; pass --days")
        return days
    if prior_date > current_date:
        raise InputError(f"{names}: the first is dated after the second. Give the earlier scan first.")
    return (current_date - prior_date).days if days is None else days


def _describe_implausible_dates(prior_date: datetime.date, current_date: datetime.date) -> str:
    """Return the problem or an empty string. Warnings may be shared, so it quotes only placeholder dates."""
    for role, date in (("prior", prior_date), ("current", current_date)):
        if date.year not in _PLAUSIBLE_YEARS or date in _PLACEHOLDER_DATES:
            return f"the {role} scan's date {date.isoformat().replace('-', '')} is a placeholder"
    if (current_date - prior_date).days > 365.25 * _MAX_INTERVAL_YEARS:
        return f"the dates are more than {_MAX_INTERVAL_YEARS} years apart, so one may be a placeholder"
    return ""
