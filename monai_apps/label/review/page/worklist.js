// The list of studies, its search, and the next sample.

import { clientId, fetchJson } from "./api.js";
import { createElement, formatCount, getElement, setChildren, showMessage } from "./dom.js";

const MAX_ROW_COUNT = 300;
const STATE_NAMES = {
  new: "to read",
  labelled: "labeled",
  skipped: "skipped",
  unsent: "not in the PACS yet",
  unreadable: "unreadable",
};
// Letters that Unicode does not decompose into a base letter and a mark.
const TRANSLITERATIONS = { ø: "o", ł: "l", đ: "d", ð: "d", ı: "i", ß: "ss", æ: "ae", œ: "oe" };
const [message, searchInput] = ["#worklist-message", "#search"].map(getElement);

const normalizeText = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{Mark}/gu, "")
    .replace(/[øłđðıßæœ]/g, (letter) => TRANSLITERATIONS[letter]);

/** Return a study's title (its patient, or else its id) and subtitle. */
export function describeStudy(study) {
  const name = study.PatientName?.replaceAll("^", " ").trim();
  const details = [
    study.kind,
    study.StudyDate?.replace(/^(\d{4})(\d\d)(\d\d)$/, "$1-$2-$3"),
    study.SeriesNumber && `series ${study.SeriesNumber}`,
    study.slice_count && formatCount(study.slice_count, "slice"),
    study.image && `image ${study.image}`,
    study.SeriesDescription,
  ];
  return {
    title: [name, study.PatientID].filter(Boolean).join(" · ") || study.id,
    subtitle: details.filter(Boolean).join(" · "),
  };
}

/** Return the three texts of a study's row. The search matches only these. */
function getRowTexts(study) {
  const { title, subtitle } = describeStudy(study);
  return [title, STATE_NAMES[study.state], [subtitle, study.note].filter(Boolean).join(" · ")];
}

export class Worklist {
  studies = [];
  segments = [];
  fullNames = new Map();
  currentId = null;

  /** `onOpen` receives the id of the study that the reader chooses. */
  constructor(onOpen) {
    this.onOpen = onOpen;
    searchInput.oninput = () => this.render();
    searchInput.addEventListener("keydown", (event) => {
      const matches = event.key === "Enter" ? this.#findMatches() : [];
      if (matches.length === 1) onOpen(matches[0].id);
    });
    getElement("#refresh").onclick = () => this.refresh(true);
  }

  /** Fetch each study's state. With `search`, the server also searches for new studies, which can be slow. */
  async refresh(search = false) {
    if (search) getElement("#refresh").disabled = true;
    try {
      const { studies, subtypes, full_names, problems, strategies } = await fetchJson("GET", "api/worklist", {
        search,
      });
      Object.assign(this, { studies, segments: subtypes, fullNames: new Map(Object.entries(full_names)) });
      getElement("#problems").hidden = !problems.length;
      getElement("#problems summary").textContent = formatCount(problems.length, "problem");
      setChildren(
        getElement("#problems ul"),
        problems.map((text) => createElement("li", {}, text)),
      );
      const options = Object.entries(strategies).map(([value, text]) =>
        createElement("option", { value }, text),
      );
      if (!getElement("#strategy").length) setChildren(getElement("#strategy"), options);
      if (message.dataset.source === "refresh") showMessage(message);
      this.render();
    } catch (error) {
      showMessage(message, error.message, "failure");
      message.dataset.source = "refresh";
    }
    if (search) getElement("#refresh").disabled = false;
  }

  /** Return the id that the chosen strategy selects, if any. */
  async requestNextId() {
    const strategy = getElement("#strategy").value || "random";
    getElement("#next").disabled = true;
    message.dataset.source = "next";
    showMessage(message, "Choosing the next case…");
    try {
      const { id } = await fetchJson("POST", `../activelearning/${strategy}`, {}, { client_id: clientId });
      if (!this.studies.some((study) => study.id === id)) await this.refresh();
      showMessage(message, id ? "" : "This strategy has no unlabeled, readable study left.");
      return id;
    } catch (error) {
      showMessage(message, error.message, "failure");
    } finally {
      getElement("#next").disabled = false;
    }
  }

  setCurrentId(id) {
    this.currentId = id;
    this.render();
    getElement("#studies [aria-current=true]")?.scrollIntoView({ block: "nearest" });
  }

  render() {
    const doneCount = this.studies.filter((study) => !["new", "unreadable"].includes(study.state)).length;
    const rows = this.#findMatches().slice(0, MAX_ROW_COUNT);
    const suffix = rows.length < this.studies.length ? `; ${rows.length} shown` : "";
    getElement("#count").textContent = `${doneCount} of ${this.studies.length} done${suffix}`;
    setChildren(
      getElement("#studies"),
      rows.map((study) => createElement("li", {}, this.#createRow(study))),
    );
  }

  #findMatches() {
    const words = normalizeText(searchInput.value).split(/[\s,^]+/);
    return this.studies.filter((study) => {
      const text = normalizeText(getRowTexts(study).join(" "));
      return words.every((word) => text.includes(word));
    });
  }

  #createRow(study) {
    const { id, note, state } = study;
    const classNames = ["", `state ${state}`, "secondary"];
    return createElement(
      "button",
      { value: id, title: note || id, ariaCurrent: id === this.currentId, onclick: () => this.onOpen(id) },
      getRowTexts(study).map((text, index) => createElement("span", { className: classNames[index] }, text)),
    );
  }
}
