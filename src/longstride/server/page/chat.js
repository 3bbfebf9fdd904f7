// The conversation and the message box.

import { Answer } from "./answer.js";
import { Refusal, chat, modelName } from "./api.js";
import { following, scrollToEnd } from "./scroll.js";
import { dialog, openSettings, setting } from "./settings.js";
import { tabStore } from "./storage.js";

const DOUBLE_TAP_MS = 300;

const find = (selector) => document.querySelector(selector);
const transcript = find("#turns");
const box = find("#message");

let turns = []; // each has a question, its element, and an Answer
let running = null; // the AbortController of the answer that is being written
let lastPress = -Infinity; // when Send or Stop was pressed, if nothing was typed since

function addTurn(question, answer) {
  const element = Object.assign(document.createElement("article"), { className: "question", dir: "auto" });
  element.textContent = question;
  transcript.append(element, answer.element);
  turns.push({ question, element, answer });
}

// The request for an answer to the last question.
function request() {
  const messages = turns.flatMap(({ question, answer }) => [{ role: "user", content: question }, answer.message]);
  messages.pop();
  if (setting("system").trim()) messages.unshift({ role: "system", content: setting("system") });
  return {
    messages,
    temperature: setting("temperature") ? Number(setting("temperature")) : null,
    max_tokens: setting("limit") ? Number(setting("limit")) : null,
    enable_thinking: setting("thinking") ? setting("thinking") === "on" : null,
  };
}

// A question that gets no answer goes back into the message box.
function send(question) {
  const answer = new Answer();
  addTurn(question, answer);
  generate(answer, () => {
    if (answer.begun) return;
    turns.pop().element.remove();
    answer.element.remove();
    setDraft(joinLines(question, box.value));
  });
}

// The last answer stays until the new one begins, and comes back if the new one fails.
function regenerate() {
  const turn = turns.at(-1);
  const previous = turn.answer;
  const answer = new Answer();
  const show = (shown) => {
    transcript.lastElementChild.replaceWith(shown.element);
    turn.answer = shown;
  };
  turn.previous = previous;
  const onEnd = (hasFailed) => {
    if (hasFailed && answer.begun) show(previous);
    turn.previous = null;
  };
  generate(answer, onEnd, () => show(answer));
}

async function generate(answer, onEnd, onBegin = () => {}) {
  const controller = new AbortController();
  setRunning(controller);
  report(null);
  save();
  box.focus();
  scrollToEnd();
  let failure = null;
  try {
    for await (const event of chat(request(), setting("key"), controller.signal)) {
      if (running !== controller) break;
      const hadBegun = answer.begun;
      answer.add(event);
      if (answer.begun && !hadBegun) following(onBegin);
    }
  } catch (error) {
    failure = error;
  }
  if (running !== controller) return; // a new chat has begun
  const isStopped = controller.signal.aborted;
  following(() => {
    answer.end(failure && (isStopped ? "stopped" : "interrupted"));
    onEnd(Boolean(failure) && !isStopped);
    setRunning(null);
    report(isStopped ? null : failure);
    save();
  });
}

// Stores what a reload should show, which is what a failure of the running request would leave. Each tab has its own.
function save() {
  const kept = [];
  let draft = box.value;
  for (const { question, answer, previous } of turns) {
    if (previous || answer.begun) kept.push({ question, answer: (previous ?? answer).state });
    else draft = joinLines(question, draft);
  }
  const isSaved = tabStore.set("conversation", JSON.stringify({ turns: kept, draft }));
  find("#unsaved").hidden = isSaved || !kept.length;
}

function restore() {
  try {
    const saved = JSON.parse(tabStore.get("conversation"));
    for (const { question, answer } of saved.turns) addTurn(question, Answer.restored(answer));
    setDraft(box.value || saved.draft);
  } catch {} // nothing was saved, or something else wrote there
  scrollToEnd();
}

function joinLines(...texts) {
  return texts.filter(Boolean).join("\n");
}

function setRunning(controller) {
  running = controller;
  transcript.classList.toggle("running", Boolean(running));
  find("#send").textContent = running ? "Stop" : "Send";
}

function setDraft(text) {
  box.value = text;
  fitBox();
}

function fitBox() {
  following(() => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  });
}

function report(error) {
  let words = error instanceof Refusal ? error.message : "the server cannot be reached; check that it is running";
  if (error?.code === "context_length_exceeded" && turns.length) words += ", or start a new chat";
  const needsKey = error?.status === 401;
  const keyWords = setting("key") ? "That API key was refused." : "This server needs an API key.";
  find("#error").textContent = !error ? "" : needsKey ? `${keyWords} Give it in Settings.` : `Error: ${words}`;
  find("#key-error").textContent = needsKey ? keyWords : "";
}

async function connect() {
  try {
    const name = await modelName(setting("key"));
    find("#model").textContent = name;
    document.title = `${name} · Longstride`;
    report(null);
  } catch (error) {
    report(error);
    return error;
  }
}

// Safari ends an input method's composition before the key's event, which only its code then tells.
const composing = (event) => event.isComposing || event.keyCode === 229;

// The button turns from Send to Stop and back, so the second half of a double click would undo the first.
find("#send").onclick = (event) => {
  if (event.detail > 1 || event.timeStamp - lastPress < DOUBLE_TAP_MS) event.preventDefault();
  else lastPress = event.timeStamp;
};
find("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = box.value;
  if (!text.trim()) return;
  setDraft("");
  send(text);
};
box.oninput = () => {
  lastPress = -Infinity;
  fitBox();
};
box.onkeydown = (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || composing(event) || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!running && !event.repeat) find("#composer").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.repeat && !composing(event) && !dialog.open) running?.abort();
};
transcript.onclick = (event) => {
  if (event.target.matches(".again") && event.detail <= 1 && !running) regenerate();
};
find("#new").onclick = () => {
  running?.abort();
  setRunning(null);
  turns = [];
  transcript.replaceChildren();
  report(null);
  save();
  box.focus();
};
find("#open-settings").onclick = () => openSettings();
dialog.onclose = () => {
  box.focus();
  connect();
};
window.onpagehide = save;
document.onvisibilitychange = save; // a phone may discard a hidden tab with no further event

find("#address").textContent = new URL("v1", location.href).href;
restore();
if ((await connect())?.status === 401) openSettings("key");
