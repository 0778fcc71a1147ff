// Plane geometry on points [row, column].

export const getDistance = (from, to) => Math.hypot(...from.map((value, axis) => value - to[axis]));

/** Return whether a voxel [slice, row, column] lies inside an annotation's contours, by the even-odd rule. */
export function containsVoxel(mark, [slice, row, column]) {
  let isInside = false;
  for (const contour of mark.outlines[slice] ?? []) {
    const points = contour.split(" ").map((point) => point.split(",").map((value) => value - 0.5));
    points.forEach(([x1, y1], index) => {
      const [x2, y2] = points.at(index - 1);
      if (y1 > row !== y2 > row && column < x1 + ((row - y1) * (x2 - x1)) / (y2 - y1)) isInside = !isInside;
    });
  }
  return isInside;
}

/** Return whether a pointer path goes around a region, as opposed to from one position to another. */
export function isLoop(points) {
  let [length, area] = [0, 0];
  points.forEach((point, index) => {
    const previous = points.at(index - 1);
    if (index) length += getDistance(previous, point);
    area += (previous[0] * point[1] - previous[1] * point[0]) / 2;
  });
  // A circle has an area of 0.08 times its squared length, and a 6:1 ellipse one of 0.03.
  return length > 2 * getDistance(points[0], points.at(-1)) && Math.abs(area) > 0.015 * length ** 2;
}
