// Watches the server, and says when it is loading its model or is gone.

import { ApiError, checkHealth } from "./api.js";

const READY_INTERVAL_MS = 5000;
const NOT_READY_INTERVAL_MS = 1000;

const statusLine = document.querySelector("#status");

// Calls `onReady` each time that the server becomes ready, since it may then have another model.
export async function watchServer({ onReady }) {
  let wasReady = false;
  while (true) {
    const problem = await findProblem();
    statusLine.textContent = problem;

    const isReady = !problem;
    if (isReady && !wasReady) onReady();
    wasReady = isReady;
    await new Promise((resolve) => setTimeout(resolve, isReady ? READY_INTERVAL_MS : NOT_READY_INTERVAL_MS));
  }
}

// Returns an empty string if the server is ready.
async function findProblem() {
  try {
    await checkHealth();
    return "";
  } catch (error) {
    if (error.code === "model_loading") return "The model is loading. A message sent now waits for it.";
    if (error instanceof ApiError) return `Not ready: ${error.message}.`;
    return "The server cannot be reached.";
  }
}
