// The training dialog: one card per model, with its settings, progress and latest result.

import { fetchJson } from "./api.js";
import {
  createButton,
  createElement,
  createRow,
  formatCount,
  getElement,
  setChildren,
  showMessage,
} from "./dom.js";

const POLL_INTERVAL_MS = 1000;
const ERROR_HEADINGS = { refused: "Not trained", failed: "Training failed", stopped: "Stopped" };
const [message, indicator] = ["#training-message", "#training-state"].map(getElement);
const cards = new Map();
let timer;
let wasRunning = false;

/** Render the trainings' states, and poll while one runs. `onEnd` is called when it ends. */
export async function pollTraining(onEnd) {
  clearTimeout(timer);
  try {
    const trainers = Object.entries(await fetchJson("GET", "api/training"));
    const running = trainers.map(([, trainer]) => getState(trainer)).find((state) => state.stage);
    for (const [name, trainer] of trainers) {
      if (!cards.has(name)) cards.set(name, createCard(name, trainer, onEnd));
      renderCard(cards.get(name), trainer, Boolean(running));
    }
    if (running || wasRunning) indicator.textContent = running ? formatStage(running) : "Training has ended";
    if (wasRunning && !running) onEnd();
    wasRunning = Boolean(running);
    if (message.dataset.source === "poll") showMessage(message);
    if (!running) return;
  } catch (error) {
    showMessage(message, error.message, "failure");
    message.dataset.source = "poll";
  }
  clearTimeout(timer);
  timer = setTimeout(() => pollTraining(onEnd), POLL_INTERVAL_MS);
}

/** Return a training's state, also when its process has not written one yet, or died before it could. */
function getState({ task, stats }) {
  const isActive = ["SUBMITTED", "RUNNING"].includes(task?.status);
  if (!task || stats.start_ts >= task.start_ts) return isActive && !stats.stage ? { stage: "Ending" } : stats;
  if (isActive) return { stage: "Starting" };
  const [status, error] =
    task.status === "STOPPED"
      ? ["stopped", "It had not begun."]
      : ["failed", "It could not start. See the log."];
  return { status, error, start_ts: task.start_ts };
}

const formatStage = ({ stage, step, total_steps }) =>
  `${stage}…${step ? ` (step ${step} of ${total_steps})` : ""}`;

function createCard(name, { description, config }, onEnd) {
  const sendCommand = async (...args) => {
    message.dataset.source = "button";
    card.trainButton.disabled = true;
    await fetchJson(...args).then(
      () => showMessage(message),
      (error) => showMessage(message, error.message, "failure"),
    );
    pollTraining(onEnd);
  };
  const inputs = Object.entries(config).map(([key, value]) =>
    createElement(
      "label",
      {},
      `${key.replaceAll("_", " ")} `,
      createElement("input", { name: key, type: "number", min: 1, required: true, value }),
    ),
  );
  const card = {
    trainButton: createElement("button", {}, "Train"),
    stopButton: createButton("Stop", "", () => sendCommand("DELETE", "../train/")),
    result: createElement("div", { role: "status" }),
  };
  const onsubmit = (event) => {
    event.preventDefault();
    sendCommand("POST", `../train/${name}`, {}, Object.fromEntries(new FormData(event.target)));
  };
  const controls = createRow(
    inputs,
    createElement("span", { className: "wide" }),
    card.trainButton,
    card.stopButton,
  );
  const heading = createElement("h3", {}, description);
  getElement("#trainers").append(
    createElement("form", { className: "card", name, onsubmit }, heading, controls, card.result),
  );
  return card;
}

function renderCard(card, trainer, isAnyRunning) {
  const state = getState(trainer);
  const createMessage = (style, text) => createElement("p", { className: `message ${style}` }, text);
  const date = state.start_ts && createElement("p", { className: "secondary" }, `Started ${state.start_ts}`);
  card.trainButton.disabled = isAnyRunning;
  card.stopButton.hidden = !state.stage;
  if (state.stage) {
    const progress = state.stage === "Training" ? { max: state.total_steps, value: state.step } : {};
    setChildren(card.result, formatStage(state), createElement("progress", progress));
  } else if (state.error) {
    const text = `${ERROR_HEADINGS[state.status ?? "failed"]}; the served model is unchanged. ${state.error}`;
    setChildren(card.result, date, createMessage(state.status === "failed" ? "failure" : "warning", text));
  } else if (state.after) {
    const reason =
      state.reason ?? (state.replaced ? "The new model is now served." : "The served model stays.");
    const table = createMetricTable(state, trainer.metric_names);
    setChildren(card.result, date, createMessage(state.replaced ? "success" : "", reason), table);
  }
}

function createMetricTable({ before, after, test_case_count, test_patient_count }, metricNames) {
  const createTableRow = (tag, cells) =>
    createElement(
      "tr",
      {},
      cells.map((cell) => createElement(tag, {}, cell)),
    );
  const rows = Object.keys(before).map((name) =>
    createTableRow("td", [metricNames[name] ?? name, before[name].toFixed(3), after[name]?.toFixed(3)]),
  );
  const testSize =
    test_case_count &&
    `${formatCount(test_case_count, "test case")} of ${formatCount(test_patient_count, "patient")}`;
  return createElement("table", {}, createTableRow("th", [testSize, "previous model", "new model"]), rows);
}
