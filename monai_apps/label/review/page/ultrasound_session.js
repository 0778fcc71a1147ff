// The review of an ultrasound image or cine loop. The state maps each labeled frame to {marks, segment}.

import { createButton, createDescriptionList, createElement, createRow, getElement } from "./dom.js";
import { assignId, Session } from "./session.js";

const NO_LESION = "";
const NOT_BREAST = "not a breast image";
const SEGMENT_PATTERN = /^(.*) \((benign|malignant)\)$/;
const ANALYSIS_DELAY_MS = 150; // so that scrolling through a loop does not analyze every frame
const form = getElement("#new-subtype");

const formatPercent = (fraction) => fraction != null && `${(100 * fraction).toFixed(0)}%`;
const getGroup = (segment) => SEGMENT_PATTERN.exec(segment)?.[2] ?? segment;
const isInconsistent = ({ answer, segment }) =>
  ["benign", "malignant"].includes(getGroup(segment)) && answer !== `looks ${getGroup(segment)}`;

/** Return the segment to preselect, or null if a prediction is flagged or inconsistent, or if they differ. */
function suggestSegment(marks) {
  const segments = marks.map(({ figures }) =>
    figures.is_ood || isInconsistent(figures) ? null : figures.segment,
  );
  return new Set(segments).size === 1 ? segments[0] : null;
}

export class UltrasoundSession extends Session {
  keyActions = Object.fromEntries([
    ["Delete", () => this.#removeMark()],
    ["0", () => this.chooseSegment(NO_LESION)],
    ...[..."123456789"].map((key) => [key, () => this.chooseSegment(this.#segments[key - 1])]),
  ]);
  /** The model's annotations by frame. A frame that the reader only scrolls past is not saved. */
  #predictions = new Map();
  #addedSegments = [];
  #hasDisplayedFrame = false;
  #timer;

  constructor(...args) {
    super(...args);
    this.resetState({});
  }

  get #frame() {
    return this.viewer.displayedIndex ?? 0;
  }

  get #segments() {
    const usedSegments = Object.values(this.state).map((label) => label.segment);
    return [...new Set([...this.worklist.segments, ...this.#addedSegments, ...usedSegments])].filter(Boolean);
  }

  get marks() {
    const { marks, segment } = this.#getLabel(this.#frame);
    const decision = segment === NO_LESION ? "rejected" : segment ? "accepted" : undefined;
    return marks.map((mark) => ({ ...mark, decision }));
  }

  get selectedMark() {
    return super.selectedMark ?? this.marks[0] ?? null;
  }

  get isUnsaved() {
    return super.isUnsaved || Boolean(form.elements.subtype.value.trim());
  }

  /** Return a frame's label. `segment` is null until chosen; `isSuggested` if the reader did not choose it. */
  #getLabel(frame) {
    const marks = this.#predictions.get(frame) ?? [];
    return this.state[frame] ?? { marks, segment: suggestSegment(marks), isSuggested: true };
  }

  #setLabel(frame, changes) {
    this.commitState({ ...this.state, [frame]: { ...this.#getLabel(frame), ...changes } });
  }

  /** Set a frame's annotations. A suggested segment remains only if the new prediction suggests it too. */
  #setMarks(frame, marks) {
    const { segment, isSuggested } = this.#getLabel(frame);
    const isOutdated = segment === NO_LESION || (isSuggested && suggestSegment(marks) !== segment);
    this.#setLabel(frame, { marks, segment: isOutdated ? null : segment });
  }

  restoreLabel({ marks, frame_segments }) {
    const getMarks = (frame) => marks.filter((mark) => mark.centre[0] === Number(frame)).map(assignId);
    const labels = Object.entries(frame_segments).map(([frame, segment]) => [
      frame,
      { marks: getMarks(frame), segment },
    ]);
    this.resetState(Object.fromEntries(labels));
    this.viewer.showSlice(Number(labels[0][0]));
  }

  handleSliceChange() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#analyzeMissingFrame(), ANALYSIS_DELAY_MS);
    // "Saved." must not appear next to an unlabeled frame. The first frame keeps the initial message.
    if (this.#hasDisplayedFrame && !(this.#frame in this.state)) this.setMessage();
    else this.render();
    this.#hasDisplayedFrame = true;
  }

  async #analyzeMissingFrame() {
    const frame = this.#frame;
    if (this.isClosed || this.isAnalyzing || frame in this.state || this.#predictions.has(frame)) return;
    this.#predictions.set(frame, (await this.requestAnalysis(frame))?.marks ?? []);
    this.render();
    this.#analyzeMissingFrame(); // the reader may have scrolled on
  }

  /** Remove the displayed frame's label, which can be undone, and show the model's result. */
  analyze() {
    const { [this.#frame]: label, ...otherLabels } = this.state;
    if (label) this.commitState(otherLabels);
    this.#predictions.delete(this.#frame);
    return this.#analyzeMissingFrame();
  }

  /** Annotation edits apply to the frame that was displayed when they were made. */
  transformMark(transform, id = null) {
    const frame = this.#frame;
    const markId = id ?? this.selectedMark?.id;
    this.enqueueAction(async () => {
      const { marks } = this.#getLabel(frame);
      const mark = marks.find((candidate) => candidate.id === markId);
      if (!mark?.mask) return;
      const replacement = { ...mark, ...(await this.requestAnnotation({ ...transform, mask: mark.mask })) };
      this.#setMarks(frame, marks.with(marks.indexOf(mark), replacement));
    }, "Classifying…");
  }

  /** Replace the selected lesion by the region that `stroke` encloses. */
  handleStroke(stroke) {
    const [frame, id] = [stroke[0][0], this.selectedMark?.id];
    this.enqueueAction(async () => {
      const mark = { ...(await this.requestAnnotation({ stroke })), origin: "reader" };
      const otherMarks = this.#getLabel(frame).marks.filter((other) => other.id !== id);
      const replacement = id === undefined ? assignId(mark) : { ...mark, id };
      this.#setMarks(frame, [...otherMarks, replacement]);
      this.selectedId = replacement.id;
    }, "Classifying…");
  }

  chooseSegment(segment) {
    const frame = this.#frame;
    if (segment !== undefined)
      this.enqueueAction(() => this.#setLabel(frame, { segment, isSuggested: false }));
  }

  /** Choose the subtype in the form, if one is typed. Return false if its group is missing. */
  applyTypedSubtype() {
    const [name, group] = [form.elements.subtype.value.trim(), form.elements.group.value];
    if (!name) return true;
    if (!group || this.isAnalyzing) {
      this.setMessage(`Choose benign or malignant for the new subtype “${name}”, or delete it.`, "failure");
      return false;
    }
    const typed = `${name} (${group})`;
    const segment = this.#segments.find((known) => known.toLowerCase() === typed.toLowerCase()) ?? typed;
    this.#addedSegments.push(segment);
    form.reset();
    this.chooseSegment(segment);
    return true;
  }

  #removeMark() {
    const [frame, id] = [this.#frame, this.selectedMark?.id];
    if (this.marks.length < 2) return this.chooseSegment(NO_LESION);
    this.enqueueAction(() =>
      this.#setMarks(
        frame,
        this.#getLabel(frame).marks.filter((mark) => mark.id !== id),
      ),
    );
  }

  submit() {
    if (this.applyTypedSubtype()) super.submit();
  }

  #validateLabel(frame) {
    const { marks, segment } = this.#getLabel(frame);
    const prefix = this.study.shape[0] > 1 ? `Frame ${frame + 1}: ` : "";
    if (segment === null) throw new Error(`${prefix}Choose a subtype or no lesion, or skip the study.`);
    if (segment && !marks.some((mark) => mark.mask))
      throw new Error(`${prefix}Draw around the lesion first.`);
  }

  /** Return the review of the labeled frames, to which `displayedFrame` is added if it has a suggestion. */
  createReview(displayedFrame) {
    const isSuggested = this.#getLabel(displayedFrame).segment !== null;
    if (!(displayedFrame in this.state) && (isSuggested || !Object.keys(this.state).length)) {
      this.#validateLabel(displayedFrame);
      this.#setLabel(displayedFrame, {});
    }
    const review = { marks: [], frame_segments: {} };
    for (const [frame, { marks, segment }] of Object.entries(this.state)) {
      this.#validateLabel(Number(frame));
      review.frame_segments[frame] = segment;
      review.marks.push(...marks.map((mark) => ({ ...mark, decision: segment ? "accepted" : "rejected" })));
    }
    return review;
  }

  renderPanel() {
    const { marks, selectedMark } = this;
    const isLoop = this.study.shape[0] > 1;
    const figures = selectedMark?.figures.segment ? selectedMark.figures : {};
    const getProbability = (segment) =>
      figures[`probability_${SEGMENT_PATTERN.exec(segment)?.[1] ?? segment}`];
    return [
      !marks.length && !(this.#frame in this.state) && this.createPlaceholder(),
      marks.map((mark, index) => this.#createCard(mark, marks.length > 1 ? `${index + 1}. ` : "")),
      createElement("h2", {}, isLoop ? `Your label for frame ${this.#frame + 1}` : "Your label"),
      this.#segments.map((segment, index) =>
        this.#createOption(
          segment,
          this.#formatSegment(segment),
          index < 9 && index + 1,
          getProbability(segment),
        ),
      ),
      this.#createOption(NO_LESION, "No lesion", "0"),
      isLoop && this.#createFrameList(),
    ];
  }

  #formatSegment(segment) {
    const [, subtype = segment, group] = SEGMENT_PATTERN.exec(segment) ?? [];
    const fullName = this.worklist.fullNames.get(subtype) ?? subtype;
    const name = fullName.includes(subtype) ? fullName : `${subtype}: ${fullName}`;
    return group ? `${name} (${group})` : name;
  }

  #createFrameList() {
    const buttons = Object.keys(this.state).map((frame) =>
      createButton(`${Number(frame) + 1}`, "", () => this.viewer.showSlice(Number(frame))),
    );
    const text = buttons.length
      ? "Submit saves this frame, and the labeled frames:"
      : "Submit saves this frame.";
    return createElement("div", { id: "labeled-frames", className: "row secondary" }, text, buttons);
  }

  #createCard(mark, prefix) {
    const { figures, mask } = mark;
    const isNotBreast = figures.answer === NOT_BREAST;
    const answer = figures.is_ood && !isNotBreast ? "needs review" : (figures.answer ?? figures.subtype);
    const isSelected = mark.id === this.selectedMark.id;
    const onclick = () => this.enqueueAction(() => this.selectMark(mark));
    const createAlert = (text) => createElement("p", { className: "alert" }, text);
    return createElement(
      "section",
      { className: `card ${mark.decision ?? "open"}`, ariaCurrent: isSelected },
      createElement("h3", { onclick }, `${prefix}The model: ${answer}`),
      isNotBreast && createAlert("If it shows another organ, press Skip. If it is a breast image, label it."),
      figures.is_ood &&
        !isNotBreast &&
        createAlert(`Flagged: ${figures.ood_reason}. Its results are not reliable.`),
      !isNotBreast && this.#createResults(figures),
      figures.answer &&
        isInconsistent(figures) &&
        createAlert(
          "The answer compares the malignancy with the threshold. The most likely subtype disagrees, so none is preselected.",
        ),
      mask &&
        isSelected &&
        createRow(
          this.createResizeButtons(mark),
          prefix && createButton("Remove", "Del", () => this.#removeMark()),
        ),
    );
  }

  #createResults(figures) {
    const unit = ["mm", "px"].find((candidate) => figures[`long_axis_${candidate}`]);
    const getAxis = (name) => figures[`${name}_axis_${unit}`].toFixed(unit === "mm" ? 1 : 0);
    const [malignancy, threshold] = [figures.malignancy, figures.malignancy_threshold].map(formatPercent);
    return createDescriptionList({
      Malignancy: figures.segment && malignancy,
      Threshold: figures.segment && malignancy && threshold && `looks malignant from ${threshold}`,
      Subtype:
        figures.segment && `${this.#formatSegment(figures.segment)}, ${formatPercent(figures.probability)}`,
      Size: unit && `${getAxis("long")} × ${getAxis("short")} ${unit}`,
      "Shows a lesion": formatPercent(figures.lesion),
      Flag: !figures.is_ood && "none",
    });
  }

  #createOption(segment, text, key, probability) {
    return createElement(
      "label",
      { className: "choice" },
      createElement("input", {
        type: "radio",
        name: "choice",
        checked: segment === this.#getLabel(this.#frame).segment,
        disabled: this.isAnalyzing,
        onchange: () => this.chooseSegment(segment),
      }),
      text,
      createElement("span", { className: "secondary", ariaHidden: true }, formatPercent(probability)),
      createElement("kbd", { ariaHidden: true }, key),
    );
  }
}
