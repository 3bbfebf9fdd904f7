// The page's entry point. It runs a request for each turn, and saves the conversation so that a reload keeps it.

import { fetchModelName, streamChatCompletion } from "./api.js";
import { AssistantMessage } from "./assistant_message.js";
import { Composer } from "./composer.js";
import { clearError, isKeyError, showError } from "./errors.js";
import { keepEndInView, scrollToEnd } from "./scroll.js";
import { getSetting, openSettings, settingsDialog } from "./settings.js";
import { watchServer } from "./status.js";
import { tabStore } from "./storage.js";
import { Transcript } from "./transcript.js";

const transcript = new Transcript({ onRegenerate: regenerate, onEdit: edit });
const composer = new Composer({ onSend: send, onStop: stop });
let activeRequest = null; // the AbortController of the request that is streaming

// Starts a turn. If no token comes, the turn is removed and its text and images go back to the message box.
function send(userText, images) {
  const message = new AssistantMessage();
  transcript.addTurn(userText, images, message);

  generate(message, {
    onEnd() {
      if (message.hasStarted) return;
      transcript.removeLastTurn();
      composer.draft = joinLines(userText, composer.draft);
      composer.attachments.images = [...images, ...composer.attachments.images];
    },
  });
}

// Replaces the last assistant message. The old one stays until the new one starts, and returns if the new one fails.
function regenerate() {
  if (activeRequest) return;
  const turn = transcript.lastTurn;
  const message = new AssistantMessage();
  turn.fallback = turn.assistantMessage;

  generate(message, {
    onFirstToken() {
      transcript.replaceLastMessage(message);
    },
    onEnd({ hasFailed }) {
      if (hasFailed && message.hasStarted) transcript.replaceLastMessage(turn.fallback);
      turn.fallback = null;
    },
  });
}

// Sends a turn again with a new text. The turns that this replaces return if it fails, or is stopped before a token.
function edit(turn, newText) {
  if (activeRequest) return;
  const message = new AssistantMessage();
  transcript.beginEdit(turn, newText, message);

  generate(message, {
    onEnd({ hasFailed }) {
      transcript.endEdit({ isKept: message.hasStarted && !hasFailed });
    },
  });
}

function stop() {
  activeRequest?.abort();
}

function startNewChat() {
  stop();
  setActiveRequest(null);
  transcript.clear();
  clearError();
  saveConversation();
  composer.focus();
}

// Streams the last turn's output into a message.
async function generate(message, { onFirstToken = () => {}, onEnd }) {
  const controller = new AbortController();
  setActiveRequest(controller);
  clearError();
  saveConversation();
  composer.focus();
  scrollToEnd();

  let error = null;
  try {
    await streamInto(message, controller, onFirstToken);
  } catch (caught) {
    error = caught;
  }
  if (activeRequest !== controller) return; // a new chat has begun

  const wasStopped = controller.signal.aborted;
  const hasFailed = error !== null && !wasStopped;
  const note = wasStopped ? "stopped" : "interrupted";
  keepEndInView(() => {
    message.finish(error ? note : null);
    onEnd({ hasFailed });
    setActiveRequest(null);
    if (hasFailed) {
      showError(error, { hasHistory: transcript.lastTurn !== undefined });
    } else {
      clearError();
    }
    saveConversation();
  });
}

async function streamInto(message, controller, onFirstToken) {
  const chunks = streamChatCompletion(buildRequest(), getSetting("key"), controller.signal);
  for await (const chunk of chunks) {
    if (activeRequest !== controller) return;
    const hadStarted = message.hasStarted;
    message.addChunk(chunk);
    if (message.hasStarted && !hadStarted) {
      showModelName(chunk.model); // the server may have restarted with another
      keepEndInView(onFirstToken);
    }
  }
}

// A setting that is left empty is sent as null, which the server takes as absent.
function buildRequest() {
  const messages = transcript.toApiMessages();
  const systemPrompt = getSetting("system");
  if (systemPrompt.trim()) messages.unshift({ role: "system", content: systemPrompt });

  const thinking = getSetting("thinking");
  return {
    messages,
    temperature: getNumberSetting("temperature"),
    max_tokens: getNumberSetting("limit"),
    enable_thinking: thinking ? thinking === "on" : null,
  };
}

function getNumberSetting(name) {
  const text = getSetting(name);
  return text ? Number(text) : null;
}

function setActiveRequest(controller) {
  activeRequest = controller;
  const isStreaming = controller !== null;
  transcript.setStreaming(isStreaming);
  composer.setStreaming(isStreaming);
}

// Stores what a reload should show, which is what a failure of the running request would leave. Each tab has its own.
function saveConversation() {
  const { turns, unansweredText, unansweredImages } = transcript.snapshot();
  const draft = joinLines(unansweredText, composer.draft);
  const draftImages = [...unansweredImages, ...composer.attachments.images];
  const isSaved = tabStore.set("conversation", JSON.stringify({ turns, draft, draftImages }));
  document.querySelector("#unsaved").hidden = isSaved || turns.length + draftImages.length === 0;
}

function restoreConversation() {
  try {
    const saved = JSON.parse(tabStore.get("conversation"));
    transcript.restore(saved.turns);
    composer.draft = composer.draft || saved.draft;
    composer.attachments.images = saved.draftImages ?? [];
  } catch {
    // Nothing was saved, or something else wrote there.
  }
  scrollToEnd();
}

function joinLines(...texts) {
  return texts.filter(Boolean).join("\n");
}

function showModelName(name) {
  document.querySelector("#model").textContent = name;
  document.title = `${name} · Longstride`;
}

// Shows the model's name, which also tests the connection and the API key. Returns the error, if there is one.
async function connect() {
  try {
    showModelName(await fetchModelName(getSetting("key")));
    clearError();
    return null;
  } catch (error) {
    showError(error);
    return error;
  }
}

document.querySelector("#address").textContent = new URL("v1", location.href).href;
document.querySelector("#new").onclick = startNewChat;
document.querySelector("#open-settings").onclick = () => openSettings();
settingsDialog.onclose = () => {
  composer.focus();
  connect();
};
window.onpagehide = saveConversation;
document.onvisibilitychange = saveConversation; // a phone may discard a hidden tab with no further event

restoreConversation();
watchServer({
  async onReady() {
    const connectionError = await connect();
    if (isKeyError(connectionError)) openSettings("key");
  },
});
