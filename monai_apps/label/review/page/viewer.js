// The image and its contours. Positions are [slice, row, column] indices of the server's display volume.

import { createSvgElement, getElement, setChildren, showMessage } from "./dom.js";
import { SliceCache } from "./slices.js";

const ZOOM_FACTOR = 3;
const WHEEL_PIXELS_PER_SLICE = 50;
const SLAB_MM = 10;
const HU_PER_PIXEL = 3;
const [stage, canvas, svg, slider] = ["#stage", "#stage canvas", "#stage svg", "#slider"].map(getElement);

const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

export class Viewer {
  study = null;
  /** The slice on the screen, to which contours and clicks refer. It lags behind `requestedIndex`. */
  displayedIndex = null;
  #options = {};
  #marks = [];
  #selectedMark = null;
  #isZoomed = false;
  #center = [0, 0];
  #isFetching = false;
  #wheelPixels = 0;

  /** `onSliceChange` is called when `displayedIndex` has changed. */
  constructor(onSliceChange) {
    this.onSliceChange = onSliceChange;
    slider.oninput = () => this.showSlice(slider.valueAsNumber);
    getElement("#window").onclick = () => this.cycleWindow();
    getElement("#slab").onclick = () => this.toggleSlab();
    getElement("#zoom").onclick = () => this.toggleZoom();
    getElement("#outlines").onclick = () => this.toggleOutlines();
    getElement("#viewer").addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
  }

  get requestedIndex() {
    return this.#options.index;
  }

  /** Show a message instead of a study. */
  clear(text, style) {
    this.study = this.displayedIndex = this.#selectedMark = null;
    this.#marks = [];
    stage.hidden = getElement("#controls").hidden = true;
    showMessage(getElement("#viewer-message"), text, style);
  }

  loadStudy(study) {
    const [sliceCount, rowCount, columnCount] = study.shape;
    Object.assign(this, { study, cache: new SliceCache(study) });
    Object.assign(canvas, { width: columnCount, height: rowCount });
    svg.setAttribute("viewBox", `0 0 ${columnCount} ${rowCount}`);
    stage.style.setProperty("--ratio", (columnCount * study.spacing[2]) / (rowCount * study.spacing[1]));
    Object.assign(slider, { max: sliceCount - 1, hidden: sliceCount === 1 });
    getElement("#controls").hidden = false;
    const { level = 0, width = 1 } = study.windows?.[0] ?? {};
    this.#options = { index: 0, level, width, slab_mm: 0 };
    this.toggleZoom(false);
    this.toggleOutlines(true);
    this.showSlice(study.windows ? Math.floor(sliceCount / 2) : 0);
  }

  showSlice(index) {
    if (this.study) this.#setOptions({ index: (slider.value = clamp(index, 0, this.study.shape[0] - 1)) });
  }

  /** A positive `count` scrolls toward the head, or toward the start of a loop. */
  scrollSlices(count) {
    this.showSlice(this.requestedIndex + (this.study?.kind === "CT" ? count : -count));
  }

  cycleWindow() {
    const windows = this.study?.windows;
    if (!windows) return;
    const { level, width } = windows[(windows.indexOf(this.#findPreset(this.#options)) + 1) % windows.length];
    this.#setOptions({ level, width });
  }

  /** Widen the window by a drag to the right, and darken the image by a drag down, in screen pixels. */
  adjustWindow(right, down) {
    if (!this.study?.windows) return;
    const { level, width } = this.#options;
    this.#setOptions({
      level: clamp(Math.round(level + HU_PER_PIXEL * down), -1500, 3000),
      width: clamp(Math.round(width + HU_PER_PIXEL * right), 10, 5000),
    });
  }

  toggleSlab() {
    if (this.study?.windows) this.#setOptions({ slab_mm: this.#options.slab_mm ? 0 : SLAB_MM });
  }

  toggleZoom(isZoomed = !this.#isZoomed) {
    getElement("#zoom").ariaPressed = this.#isZoomed = isZoomed;
    this.#setCenter(this.#selectedMark?.centre?.slice(1) ?? [canvas.height / 2, canvas.width / 2]);
  }

  /** Move the zoomed image by screen pixels. */
  panImage(right, down) {
    const { width, height } = canvas.getBoundingClientRect();
    const [row, column] = this.#center;
    this.#setCenter([row - (down * canvas.height) / height, column - (right * canvas.width) / width]);
  }

  toggleOutlines(isVisible = stage.classList.contains("without-outlines")) {
    stage.classList.toggle("without-outlines", !isVisible);
    getElement("#outlines").ariaPressed = isVisible;
  }

  setMarks(marks, selectedMark) {
    if (selectedMark?.centre && selectedMark.id !== this.#selectedMark?.id)
      this.#setCenter(selectedMark.centre.slice(1));
    this.#marks = marks;
    this.#selectedMark = selectedMark;
    this.#drawMarks();
  }

  /** Return the voxel under a pointer event. */
  getVoxel({ clientX, clientY }) {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    const row = ((clientY - top) / height) * canvas.height;
    const column = ((clientX - left) / width) * canvas.width;
    return [this.displayedIndex, row - 0.5, column - 0.5];
  }

  /** The thickness of the maximum intensity projection, or 0. */
  get slabMm() {
    return this.#options.slab_mm;
  }

  #findPreset({ level, width }) {
    return this.study.windows?.find((preset) => preset.level === level && preset.width === width);
  }

  #setOptions(changes) {
    this.#options = { ...this.#options, ...changes };
    this.#fetchLatest();
  }

  /** Fetch one image at a time, always for the latest options, so that fast scrolling builds no queue. */
  async #fetchLatest() {
    if (this.#isFetching || !this.study) return;
    const [study, cache, options] = [this.study, this.cache, this.#options];
    const isCurrent = () => study === this.study && options === this.#options;
    this.#isFetching = true;
    const image = await cache.getImage(options).catch((error) => error);
    this.#isFetching = false;
    if (study === this.study) this.#drawImage(image, options);
    if (isCurrent()) cache.prefetchAdjacent(options, isCurrent);
    else this.#fetchLatest();
  }

  #drawImage(image, options) {
    stage.hidden = image instanceof Error;
    showMessage(getElement("#viewer-message"), image.message, "failure");
    if (stage.hidden) return;
    canvas.getContext("2d").drawImage(image, 0, 0);
    const { index, level, width, slab_mm } = options;
    const { numbers, counting, shape } = this.study;
    const frameText = shape[0] > 1 ? `Frame ${index + 1} of ${shape[0]}` : "";
    getElement("#position").textContent = numbers ? `Slice ${numbers[index]}` : frameText;
    getElement("#position").title = counting ? `Slices are ${counting}` : "";
    getElement("#window span").textContent = this.#findPreset(options)?.name ?? `W ${width} L ${level}`;
    getElement("#slab").ariaPressed = slab_mm > 0;
    if (index === this.displayedIndex) return;
    this.displayedIndex = index;
    this.#drawMarks();
    this.onSliceChange();
  }

  #drawMarks() {
    const groups = this.#marks.map((mark) => {
      const contours = mark.outlines[this.displayedIndex] ?? [];
      const hasRing = contours.length > 0 && mark.id === this.#selectedMark?.id && this.study.kind === "CT";
      return createSvgElement(
        "g",
        { class: mark.decision ?? "open", "data-mark": mark.id },
        contours.map((points) => createSvgElement("polygon", { points })),
        hasRing && this.#createRing(mark),
      );
    });
    setChildren(svg.firstElementChild, groups);
  }

  /** Return a circle that makes a small nodule easy to locate. */
  #createRing({ centre: [, row, column], figures }) {
    const radius = (figures.long_axis_mm / 2 + 8) / this.study.spacing[2];
    return createSvgElement("circle", { cx: column + 0.5, cy: row + 0.5, r: radius });
  }

  /** Set the pixel at the center of the zoomed view. */
  #setCenter([row, column]) {
    this.#center = [clamp(row, 0, canvas.height), clamp(column, 0, canvas.width)];
    const getOffset = (position, size) => `${this.#isZoomed * ZOOM_FACTOR * (50 - (100 * position) / size)}%`;
    stage.style.setProperty("--zoom", this.#isZoomed ? ZOOM_FACTOR : 1);
    stage.style.translate = `${getOffset(this.#center[1], canvas.width)} ${getOffset(this.#center[0], canvas.height)}`;
  }

  /** A wheel notch scrolls one slice, and a touchpad's small deltas accumulate. */
  #handleWheel(event) {
    event.preventDefault();
    this.#wheelPixels += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_PIXELS_PER_SLICE : event.deltaY;
    if (Math.abs(this.#wheelPixels) < WHEEL_PIXELS_PER_SLICE) return;
    this.scrollSlices(-Math.sign(this.#wheelPixels));
    this.#wheelPixels = 0;
  }
}
