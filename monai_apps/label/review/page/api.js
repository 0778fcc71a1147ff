// HTTP requests. A failure throws an Error with the server's message.

/** Another reader has saved the label `version`. */
export class ConflictError extends Error {
  constructor(message, version) {
    super(message);
    this.version = version;
  }
}

/** Identifies this tab. */
export const clientId = `review page ${Math.random().toString(36).slice(2)}`;

export async function sendRequest(method, path, query = {}, body = undefined, signal = undefined) {
  const isJson = body && !(body instanceof FormData);
  const options = isJson
    ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } }
    : { body };
  const url = `${path}?${new URLSearchParams(query)}`;
  const response = await fetch(url, { method, signal, ...options }).catch(() => {
    throw new Error("The server does not respond. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  const { detail, version } = await response.json().catch(() => ({}));
  const message =
    typeof detail === "string" ? detail : `The server returned ${response.status}. See its log.`;
  throw response.status === 409 ? new ConflictError(message, version) : new Error(message);
}

export const fetchJson = async (...args) => (await sendRequest(...args)).json();

function createForm(params) {
  const form = new FormData();
  form.set("params", JSON.stringify({ ...params, client_id: clientId }));
  return form;
}

export function runInference(image, frame, signal) {
  const form = createForm({ review: true, frame });
  return fetchJson("POST", "../infer/automatic", { image, output: "json" }, form, signal);
}

export function saveLabel(image, tag, review, params) {
  const form = createForm(params);
  form.set("label", new Blob([JSON.stringify(review)]), "label.review");
  return fetchJson("PUT", "../datastore/label", { image, tag }, form);
}
