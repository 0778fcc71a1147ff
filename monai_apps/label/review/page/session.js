// The review of one study: an immutable state with undo, a queue that orders all actions, and saving.

import { ConflictError, fetchJson, runInference, saveLabel } from "./api.js";
import { createButton, createElement, getElement, setChildren, showMessage } from "./dom.js";

const RESIZE_FACTOR = 1.1;
let nextMarkId = 0;

export const assignId = (mark) => ({ ...mark, id: nextMarkId++ });

/**
 * Subclasses provide `marks`, `keyActions`, `restoreLabel`, `analyze`, `transformMark`, `createReview` and
 * `renderPanel`.
 */
export class Session {
  /** Everything that would be saved. It is replaced, never modified. */
  state = null;
  selectedId = null;
  isAnalyzing = false;
  #savedState = null;
  #undoStack = [];
  #redoStack = [];
  #queue = [];
  #activity = "";
  #message = [];
  #conflict = null;
  #controller = new AbortController();

  constructor(study, viewer, worklist) {
    Object.assign(this, { study, viewer, worklist, version: study.version, hasLabel: Boolean(study.label) });
    this.warnings = new Set(study.warnings);
  }

  get isClosed() {
    return this.#controller.signal.aborted;
  }

  get isUnsaved() {
    return this.state !== this.#savedState || this.#queue.length > 0;
  }

  get selectedMark() {
    return this.marks.find((mark) => mark.id === this.selectedId) ?? null;
  }

  /** Show the saved label, or else the model's result. */
  start() {
    const { label } = this.study;
    if (!label) return this.analyze();
    if (label.failure) {
      this.addWarnings([label.failure.replace(/\.$/, "")]);
      return this.render();
    }
    this.addWarnings(label.warnings);
    this.restoreLabel(label);
    this.setMessage("This is the saved label.", "success");
  }

  /** Abort the pending analysis, and stop rendering. */
  close() {
    this.#controller.abort();
  }

  confirmDiscard() {
    return !this.isUnsaved || confirm("Your changes to this study are not saved. Discard them?");
  }

  /** Return the model's result for a frame, or null after showing the error. */
  async requestAnalysis(frame) {
    this.isAnalyzing = true;
    this.setMessage();
    try {
      const result = await runInference(this.study.id, frame, this.#controller.signal);
      this.addWarnings(result.warnings);
      return { ...result, marks: result.marks.map(assignId) };
    } catch (error) {
      this.#message = [error.message, "failure"];
      return null;
    } finally {
      this.isAnalyzing = false;
    }
  }

  /** Return the annotation that the server computes for a click, a stroke or a transformed mask. */
  async requestAnnotation(edit) {
    const query = { image: this.study.id, grid: this.study.grid };
    const { warnings, ...mark } = await fetchJson("POST", "api/mark", query, edit);
    this.addWarnings(warnings);
    return mark;
  }

  /**
   * Run `action` after all earlier actions, so that it sees the selection that they leave. If one throws, the
   * rest are dropped, because they were meant for its result. Input during an analysis is ignored.
   */
  async enqueueAction(action, activity = "") {
    if (this.isAnalyzing || this.#queue.push({ action, activity }) > 1) return;
    while (this.#queue.length && !this.isClosed) {
      this.#activity = this.#queue[0].activity;
      if (this.#activity) this.render();
      try {
        this.#message = (await this.#queue[0].action()) ?? [];
        this.#queue.shift();
      } catch (error) {
        this.#message = [error.message, "failure"];
        this.#queue = [];
      }
    }
    this.#activity = "";
    this.render();
  }

  /** Set the state that the reader has not changed, such as a saved label. */
  resetState(state) {
    this.state = this.#savedState = state;
    this.#undoStack = [];
    this.#redoStack = [];
  }

  /** Set a state that the reader has changed, and can undo. */
  commitState(state) {
    this.#undoStack.push([this.state, this.selectedId, this.viewer.requestedIndex]);
    this.#redoStack = [];
    this.state = state;
  }

  undo() {
    this.enqueueAction(() => this.#restoreState(this.#undoStack, this.#redoStack));
  }

  redo() {
    this.enqueueAction(() => this.#restoreState(this.#redoStack, this.#undoStack));
  }

  #restoreState(source, target) {
    if (!source.length) return;
    const [state, selectedId, sliceIndex] = source.pop();
    target.push([this.state, this.selectedId, sliceIndex]);
    Object.assign(this, { state, selectedId });
    this.viewer.showSlice(sliceIndex);
  }

  selectMark(mark, showsSlice = true) {
    this.selectedId = mark?.id ?? null;
    if (showsSlice && mark?.centre && !this.isClosed) this.viewer.showSlice(mark.centre[0]);
  }

  /** Select the next (1) or previous (-1) annotation. */
  selectAdjacent(direction) {
    this.enqueueAction(() => {
      const index = this.marks.findIndex((mark) => mark.id === this.selectedMark?.id);
      this.selectMark(this.marks.at((index + direction) % this.marks.length));
    });
  }

  resizeMark(direction, id = null) {
    this.transformMark({ scale: RESIZE_FACTOR ** direction }, id);
  }

  createResizeButtons({ id }) {
    const create = (text, name, direction) =>
      Object.assign(
        createButton(text, "", () => this.resizeMark(direction, id)),
        { ariaLabel: name, title: name },
      );
    return [create("−", "Smaller", -1), create("+", "Larger", 1)];
  }

  submit() {
    const index = this.viewer.displayedIndex ?? 0;
    this.enqueueAction(() => this.#save("final", this.createReview(index)), "Saving…");
  }

  /** Exclude the study from the strategies and from training. */
  skip() {
    if (this.hasLabel && !confirm("Skipping this study removes its saved label. Skip it?")) return;
    this.enqueueAction(() => this.#save("skipped", { marks: [] }), "Saving…");
  }

  /** Repeat the request that conflicted, replacing exactly the version that the reader was warned of. */
  replaceConflictingLabel() {
    const { version, tag } = this.#conflict;
    this.version = version;
    if (tag === "final") this.submit();
    else this.skip();
  }

  async #save(tag, { marks, ...fields }) {
    const review = {
      ...fields,
      marks: marks.map(({ mask, figures, origin, decision }) => ({ mask, figures, origin, decision })),
      warnings: [...this.warnings],
    };
    this.#conflict = null;
    try {
      await saveLabel(this.study.id, tag, review, { replaces: this.version, grid: this.study.grid });
    } catch (error) {
      if (error instanceof ConflictError) this.#conflict = { version: error.version, tag };
      this.#savedState = undefined;
      throw error;
    } finally {
      this.worklist.refresh();
    }
    this.#savedState = this.state;
    this.hasLabel = tag === "final";
    return [this.hasLabel ? "Saved." : "Skipped. This study is not used for training.", "success"];
  }

  addWarnings(warnings = []) {
    for (const warning of warnings) this.warnings.add(warning);
  }

  setMessage(...message) {
    this.#message = message;
    this.render();
  }

  render() {
    if (this.isClosed) return;
    const activity = this.isAnalyzing ? "Analyzing…" : this.#activity;
    const [text = this.isUnsaved ? "Not saved yet." : "", style] = activity ? [activity] : this.#message;
    showMessage(getElement("#reading-message"), text, style);
    const warnings = [...this.warnings].map((warning) => createElement("li", {}, `${warning}.`));
    setChildren(getElement("#warnings"), warnings);
    setChildren(getElement("#findings"), this.renderPanel());
    getElement("#findings [aria-current=true]")?.scrollIntoView({ block: "nearest" });
    for (const id of ["#submit", "#analyze", "#skip"]) getElement(id).disabled = this.isAnalyzing;
    getElement("#undo").disabled = !this.#undoStack.length;
    getElement("#redo").disabled = !this.#redoStack.length;
    getElement("#reopen").hidden = !this.hasLabel && !this.#conflict;
    getElement("#replace").hidden = !this.#conflict;
    this.viewer.setMarks(this.marks, this.selectedMark);
  }

  createPlaceholder() {
    return createElement("h2", {}, this.isAnalyzing ? "Waiting for the model" : "There is no result");
  }
}
