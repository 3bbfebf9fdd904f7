// Shows the latest error above the message box, and a missing or wrong API key in the settings too.

import { ApiError } from "./api.js";
import { getSetting } from "./settings.js";

const errorLine = document.querySelector("#error");
const keyErrorLine = document.querySelector("#key-error");

export function isKeyError(error) {
  return error?.status === 401;
}

export function clearError() {
  errorLine.textContent = "";
  keyErrorLine.textContent = "";
}

// Shows a problem that the page itself has found.
export function showProblem(text) {
  errorLine.textContent = `Error: ${text}`;
}

// `hasHistory` says whether a new chat would make the prompt shorter.
export function showError(error, { hasHistory = false } = {}) {
  clearError();
  if (isKeyError(error)) {
    const problem = getSetting("key") ? "That API key was refused." : "This server needs an API key.";
    errorLine.textContent = `${problem} Give it in Settings.`;
    keyErrorLine.textContent = problem;
  } else {
    errorLine.textContent = `Error: ${describe(error, hasHistory)}`;
  }
}

function describe(error, hasHistory) {
  if (!(error instanceof ApiError)) return "the server cannot be reached; check that it is running";
  if (error.code === "context_length_exceeded" && hasHistory) return `${error.message}, or start a new chat`;
  return error.message;
}
