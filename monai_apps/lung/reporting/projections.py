"""Mean-intensity projections of a whole scan, with numbered circles around its findings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.io.html_reports import encode_data_url
from monai_apps.lung.reporting.drawing import apply_window

_VOXEL_MM = 2.0
_VIEWS = {"From the front": (1, "RL"), "From the side": (2, "AP")}
_LABEL_RADIUS_MM = 10.0  # the radius that a label occupies
_DIRECTIONS = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(12) * np.pi / 6])


def render_projections(scan: Volume, spheres: Sequence[Sequence[float]]) -> list[dict[str, Any]]:
    """Return the frontal and lateral views of `scan` in millimeters. `spheres` are x, y, z and diameter."""
    coarse, findings, views = resample_volume(scan, _VOXEL_MM), np.reshape(spheres, (-1, 4)), []
    for name, (axis, sides) in _VIEWS.items():
        projection = coarse.array.mean(axis=axis)[::-1]
        spacing = np.delete(coarse.spacing_mm, axis)
        height, width = projection.shape * spacing
        up, across = ((np.delete(coarse.to_index(findings[:, :3]), axis, 1) + 0.5) * spacing).T
        circles = np.column_stack([across, height - up, findings[:, 3] / 2 + 4])
        views.append(
            {
                "name": name,
                "sides": sides,
                "src": encode_data_url(apply_window(projection, np.percentile(projection, [2, 99.5]))),
                "marks": np.column_stack([circles, position_labels(circles, width, height)])
                .round(1)
                .tolist(),
                "width": round(width),
                "height": round(height),
            }
        )
    return views


def position_labels(circles: np.ndarray, width: float, height: float) -> np.ndarray:
    """Return, for each circle (x, y, radius), the nearest free label position and its leader line's ends."""
    occupied, rows = circles, []
    for *center, radius in circles:
        distances = radius + _LABEL_RADIUS_MM * np.repeat(np.arange(1.5, 8), len(_DIRECTIONS))[:, None]
        directions = np.resize(_DIRECTIONS, (len(distances), 2))
        positions = center + distances * directions
        edge_distance = np.minimum(positions, (width, height) - positions).min(axis=1)
        clearance = np.minimum(
            (cdist(positions, occupied[:, :2]) - occupied[:, 2]).min(axis=1), edge_distance
        )
        best = np.minimum(clearance, _LABEL_RADIUS_MM).argmax()
        position, direction = positions[best], directions[best]
        occupied = np.vstack([occupied, [*position, _LABEL_RADIUS_MM]])
        rows.append(
            [*position, *(center + radius * direction), *(position - 0.8 * _LABEL_RADIUS_MM * direction)]
        )
    return np.reshape(rows, (-1, 6))
