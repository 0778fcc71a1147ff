// Converts pointer input on the image into clicks, strokes, moves, panning and windowing.

import { getElement } from "./dom.js";
import { isLoop } from "./geometry.js";

const MAX_CLICK_PIXELS = 5;
const [LEFT_BUTTON, RIGHT_BUTTON] = [0, 2];
const [stage, strokePreview] = ["#stage", "#stage .stroke"].map(getElement);

/** Send gestures to `viewer` and to the session that `getSession()` returns. */
export function attachPointerHandlers(viewer, getSession) {
  stage.oncontextmenu = (event) => event.preventDefault();
  stage.onpointerdown = (start) => {
    const session = getSession();
    if (!session || viewer.displayedIndex === null) return;
    const group = start.target.closest("[data-mark]");
    const mark = group && session.marks.find(({ id }) => id === Number(group.dataset.mark));
    const isEditing = start.button === LEFT_BUTTON && !start.shiftKey;
    const path = [viewer.getVoxel(start)];
    const getShift = () => [1, 2].map((axis) => path.at(-1)[axis] - path[0][axis]);
    const getGesture = () => {
      if (!isEditing) return start.button === RIGHT_BUTTON ? "window" : "pan";
      if (session.handleStroke && (!mark || isLoop(path.map((voxel) => voxel.slice(1))))) return "stroke";
      return mark ? "move" : "pan";
    };
    let [previous, isDrag] = [start, false];
    stage.setPointerCapture(start.pointerId);

    stage.onpointermove = (event) => {
      path.push(viewer.getVoxel(event));
      isDrag ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > MAX_CLICK_PIXELS;
      if (!isDrag) return;
      const [gesture, delta] = [
        getGesture(),
        [event.clientX - previous.clientX, event.clientY - previous.clientY],
      ];
      previous = event;
      if (gesture === "window") viewer.adjustWindow(...delta);
      if (gesture === "pan") viewer.panImage(...delta);
      group?.setAttribute("transform", `translate(${gesture === "move" ? getShift().reverse() : 0})`);
      // A drag inside an outline can still become a stroke, so its path is previewed too.
      if (isEditing && session.handleStroke)
        strokePreview.setAttribute(
          "points",
          path.map(([, row, column]) => [column + 0.5, row + 0.5]),
        );
    };
    stage.onpointerup = stage.onpointercancel = (event) => {
      stage.onpointermove = stage.onpointerup = stage.onpointercancel = null;
      strokePreview.removeAttribute("points");
      group?.removeAttribute("transform");
      if (event.type === "pointercancel" || !isEditing) return;
      if (isDrag && getGesture() === "move") session.transformMark({ shift: getShift() }, mark.id);
      else if (isDrag && getGesture() === "stroke") session.handleStroke([...path, path[0]]);
      else if (!isDrag && mark) session.enqueueAction(() => session.selectMark(mark, false));
      else if (!isDrag) session.handleClick?.(path[0]);
    };
  };
}
