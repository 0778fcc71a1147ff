// The entry point: opens studies, tracks the URL, and dispatches keys.

import { clientId, fetchJson } from "./api.js";
import { CtSession } from "./ct_session.js";
import { getElement } from "./dom.js";
import { attachPointerHandlers } from "./pointer.js";
import { pollTraining } from "./training.js";
import { UltrasoundSession } from "./ultrasound_session.js";
import { Viewer } from "./viewer.js";
import { describeStudy, Worklist } from "./worklist.js";

const SESSION_CLASSES = { CT: CtSession, US: UltrasoundSession };
const viewer = new Viewer(() => session?.handleSliceChange?.());
const worklist = new Worklist((id) => confirmLeave() && openStudy(id));
let session = null;
let latestRequest = null;

const confirmLeave = () => !session || session.confirmDiscard();
const getIdFromUrl = () => new URLSearchParams(location.hash.slice(1)).get("study");
const setIdInUrl = (id) => history.replaceState(null, "", `#${new URLSearchParams({ study: id })}`);

async function openStudy(id) {
  session?.close();
  session = null;
  setIdInUrl(id);
  worklist.setCurrentId(id);
  renderLayout(worklist.studies.find((study) => study.id === id) ?? { id }, false);
  viewer.clear("Loading…");
  getElement("#new-subtype").reset();
  getElement("#viewer").focus();
  const request = fetchJson("GET", "api/study", { image: id, client_id: clientId }).catch((error) => error);
  const study = await (latestRequest = request);
  if (request !== latestRequest) return;
  if (study instanceof Error) {
    viewer.clear(study.message, "failure");
    return worklist.refresh();
  }
  renderLayout(study, true);
  viewer.loadStudy(study);
  session = new SESSION_CLASSES[study.kind](study, viewer, worklist);
  session.start();
}

function renderLayout(study, isLoaded) {
  const { title, subtitle } = describeStudy(study);
  getElement("#title").textContent = title;
  getElement("#subtitle").textContent = subtitle;
  getElement("#reading").hidden = !isLoaded;
  for (const element of document.querySelectorAll("[data-kind]"))
    element.hidden = !isLoaded || element.dataset.kind !== study.kind;
}

async function openNextStudy() {
  if (getElement("#next").disabled) return;
  const [request, id] = [latestRequest, await worklist.requestNextId()];
  // The reader may have opened another study, or edited this one, while the strategy was scoring.
  if (id && request === latestRequest && confirmLeave()) openStudy(id);
}

/** Only these keys repeat while held down. */
const SCROLL_COUNTS = { ArrowUp: 1, ArrowDown: -1, PageUp: 10, PageDown: -10 };
const SHIFT_PIXELS = { ArrowUp: [-3, 0], ArrowDown: [3, 0], ArrowLeft: [0, -3], ArrowRight: [0, 3] };
const KEY_ACTIONS = {
  ArrowRight: () => session?.selectAdjacent(1),
  ArrowLeft: () => session?.selectAdjacent(-1),
  "+": () => session?.resizeMark(1),
  "=": () => session?.resizeMark(1),
  "-": () => session?.resizeMark(-1),
  Enter: () => session?.submit(),
  n: openNextStudy,
  w: () => viewer.cycleWindow(),
  m: () => viewer.toggleSlab(),
  z: () => viewer.toggleZoom(),
  o: () => viewer.toggleOutlines(),
  "/": () => getElement("#search").focus(),
};

function getKeyAction(key, { ctrlKey, metaKey, altKey, shiftKey }) {
  if (altKey) return null;
  if (ctrlKey || metaKey) {
    if (key === "y" || (key === "z" && shiftKey)) return () => session?.redo();
    return key === "z" ? () => session?.undo() : null;
  }
  if (shiftKey && key in SHIFT_PIXELS) return () => session?.transformMark({ shift: SHIFT_PIXELS[key] });
  if (key in SCROLL_COUNTS) return () => viewer.scrollSlices(SCROLL_COUNTS[key]);
  return session?.keyActions[key] ?? KEY_ACTIONS[key];
}

addEventListener("keydown", (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (key === "Escape") getElement("#viewer").focus();
  const isTyping = event.target.matches("input:not([type=range], [type=radio]), select");
  const isActivating = key === "Enter" && event.target.matches("button, a, summary");
  const action = !isTyping && !isActivating && !getElement("#training").open && getKeyAction(key, event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || (key in SCROLL_COUNTS && !event.shiftKey)) action();
});

// After a mouse click on a button, Enter must submit instead of activating that button again.
addEventListener(
  "click",
  (event) => event.detail && event.target.closest("button") && getElement("#viewer").focus(),
);
addEventListener("beforeunload", (event) => session?.isUnsaved && event.preventDefault());
addEventListener("hashchange", () =>
  getIdFromUrl() && confirmLeave() ? openStudy(getIdFromUrl()) : setIdInUrl(worklist.currentId ?? ""),
);

for (const name of ["submit", "analyze", "skip", "undo", "redo"])
  getElement(`#${name}`).onclick = () => session[name]();
getElement("#replace").onclick = () => session.replaceConflictingLabel();
getElement("#reopen").onclick = () => confirmLeave() && openStudy(session.study.id);
getElement("#strategy").onchange = () => getElement("#next").focus();
getElement("#next").onclick = openNextStudy;
getElement("#new-subtype").onsubmit = (event) => {
  event.preventDefault();
  if (session.applyTypedSubtype()) getElement("#viewer").focus();
};
getElement("#open-training").onclick = () => {
  getElement("#training").showModal();
  pollTraining(() => worklist.refresh());
};

attachPointerHandlers(viewer, () => session);
pollTraining(() => worklist.refresh());
await worklist.refresh();
if (getIdFromUrl()) openStudy(getIdFromUrl());
worklist.refresh(true);
