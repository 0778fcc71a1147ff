// The review of a CT: accept or reject each finding, and add missed nodules. The state is the annotations.

import { fetchJson } from "./api.js";
import {
  createButton,
  createDescriptionList,
  createElement,
  createRow,
  createSvgElement,
  formatCount,
  setChildren,
} from "./dom.js";
import { containsVoxel, getDistance } from "./geometry.js";
import { assignId, Session } from "./session.js";

const formatLength = (value) => `${value.toFixed(1)} mm`;

export class CtSession extends Session {
  keyActions = {
    a: () => this.setDecision("accepted"),
    r: () => this.setDecision("rejected"),
    Delete: () => this.setDecision("rejected"),
  };
  /** Whether the model or a saved label has covered the scan. Only then do no annotations mean no nodule. */
  #hasResult = false;
  #falsePositiveNote = "";
  #planesByMask = new WeakMap();

  get marks() {
    return this.state ?? [];
  }

  restoreLabel({ marks }) {
    this.#hasResult = true;
    this.resetState(marks.map(assignId));
    this.selectMark(this.marks[0]);
  }

  async analyze() {
    if (this.isAnalyzing || !this.confirmDiscard()) return;
    const result = await this.requestAnalysis(0);
    if (result) {
      this.#falsePositiveNote = result.false_findings;
      this.restoreLabel(result);
    }
    this.render();
  }

  /** Scale or shift the annotation `id`, by default the selected one. The server measures it again. */
  transformMark(transform, id = null) {
    this.enqueueAction(async () => {
      const mark = this.marks.find((candidate) => candidate.id === (id ?? this.selectedId));
      if (!mark?.mask) return;
      this.#replaceMark({ ...mark, ...(await this.requestAnnotation({ ...transform, mask: mark.mask })) });
      this.selectMark(mark, false);
    }, "Measuring…");
  }

  #replaceMark(mark) {
    const replacement = { ...mark, decision: mark.decision ?? "accepted" };
    this.commitState(this.marks.map((other) => (other.id === mark.id ? replacement : other)));
  }

  /** Accept or reject the finding `id`, by default the selected one, and select the next open one. */
  setDecision(decision, id = null) {
    this.enqueueAction(() => {
      const mark = this.marks.find((candidate) => candidate.id === (id ?? this.selectedId));
      if (!mark) return;
      const isRemoved = decision === "rejected" && mark.origin === "reader";
      if (isRemoved) this.commitState(this.marks.filter((other) => other !== mark));
      else this.#replaceMark({ ...mark, decision });
      this.selectMark(this.marks.find((other) => !other.decision) ?? (isRemoved ? null : mark));
    });
  }

  /** Select the finding at a voxel, or else add the nodule that the server segments there. */
  handleClick(point) {
    const slab_mm = this.viewer.slabMm;
    this.enqueueAction(async () => {
      const clicked = this.marks.find((mark) => containsVoxel(mark, point));
      if (clicked) return this.selectMark(clicked, false);
      const mark = assignId({
        ...(await this.requestAnnotation({ point, slab_mm })),
        origin: "reader",
        decision: "accepted",
      });
      const duplicate = this.marks.find((other) => this.#isSameNodule(mark, other));
      if (!duplicate) this.commitState([...this.marks, mark]);
      this.selectMark(duplicate ?? mark, slab_mm > 0);
      if (duplicate && duplicate.origin !== "reader")
        throw new Error(`This is finding ${this.marks.indexOf(duplicate) + 1}, so nothing was added.`);
    }, "Measuring…");
  }

  #isSameNodule(mark, other) {
    const toMillimeters = ({ centre }) => centre.map((index, axis) => index * this.study.spacing[axis]);
    const radius = Math.min(mark.figures.mean_diameter_mm, other.figures.mean_diameter_mm) / 2;
    return (
      getDistance(toMillimeters(mark), toMillimeters(other)) < radius || containsVoxel(other, mark.centre)
    );
  }

  createReview() {
    const openIndex = this.marks.findIndex((mark) => !mark.decision);
    if (openIndex >= 0) throw new Error(`Finding ${openIndex + 1} is still open. Accept or reject it first.`);
    if (!this.#hasResult && !this.marks.length)
      throw new Error(
        "This scan has no result, so it cannot be saved as clear. Analyze it again, or add its nodules.",
      );
    return { marks: this.marks };
  }

  renderPanel() {
    const count = this.marks.length;
    const note =
      this.#falsePositiveNote &&
      `${count ? "" : "This does not rule out a nodule. "}${this.#falsePositiveNote}`;
    return [
      this.#hasResult
        ? createElement("h2", {}, count ? formatCount(count, "finding") : "No finding")
        : this.createPlaceholder(),
      this.marks.map((mark, index) => this.#createCard(mark, index + 1)),
      note && createElement("p", { className: "secondary" }, note),
    ];
  }

  #createCard(mark, number) {
    const { figures, decision = "open" } = mark;
    const isSelected = mark.id === this.selectedId;
    const onclick = (event) =>
      event.target.closest("button") || this.enqueueAction(() => this.selectMark(mark));
    const title = `${number}. ${formatLength(figures.mean_diameter_mm)} ${figures.type}, ${figures.side}`;
    return createElement(
      "section",
      { className: `card ${decision}`, ariaCurrent: isSelected, onclick },
      createRow(
        createElement("h3", {}, title),
        createElement(
          "span",
          { className: `state ${decision}` },
          mark.origin === "reader" ? "added" : decision,
        ),
      ),
      createElement("p", {}, `Lung-RADS ${figures.category} by size · slice ${figures.slice}`),
      figures.note && createElement("p", { className: "alert" }, `Note: ${figures.note}.`),
      isSelected && [this.#createMeasurements(figures), this.#createActions(mark), this.#getPlanes(mark)],
    );
  }

  #createMeasurements(figures) {
    return createDescriptionList({
      Axes: `${figures.long_axis_mm.toFixed(1)} × ${formatLength(figures.short_axis_mm)}`,
      "Solid part": figures.type === "part-solid" && formatLength(figures.solid_mm),
      Volume: `${figures.volume_mm3.toFixed(0)} mm³`,
      Attenuation: `${figures.mean_hu.toFixed(0)} HU`,
      Score: figures.probability?.toFixed(2),
    });
  }

  #createActions(mark) {
    const isAdded = mark.origin === "reader";
    return createRow(
      !isAdded && createButton("Accept", "A", () => this.setDecision("accepted", mark.id)),
      createButton(isAdded ? "Remove" : "Reject", "R", () => this.setDecision("rejected", mark.id)),
      this.createResizeButtons(mark),
    );
  }

  /** Return the coronal and sagittal views of a finding, which load once per mask. */
  #getPlanes({ mask }) {
    if (!this.#planesByMask.has(mask)) {
      const container = createElement("div", { className: "planes" });
      this.#planesByMask.set(mask, container);
      fetchJson("POST", "api/planes", { image: this.study.id, grid: this.study.grid }, mask).then(
        (planes) => setChildren(container, planes.map(createPlane)),
        (error) => setChildren(container, error.message),
      );
    }
    return this.#planesByMask.get(mask);
  }
}

function createPlane({ name, sides, src, contours, pixels }) {
  const image = createSvgElement(
    "svg",
    { viewBox: `0 0 ${pixels} ${pixels}`, role: "img", "aria-label": `${name} view` },
    createSvgElement("image", { href: src, width: pixels, height: pixels }),
    contours.map((points) => createSvgElement("polygon", { points })),
  );
  const captions = [sides[0], name, sides[1]].map((text) => createElement("span", {}, text));
  return createElement("figure", {}, image, createElement("figcaption", {}, captions));
}
