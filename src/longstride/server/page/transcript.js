// The turns of the conversation, and their elements on the page.

import { AssistantMessage } from "./assistant_message.js";
import { createThumbnail } from "./attachments.js";

export class Transcript {
  #element = document.querySelector("#turns");

  // Each has `userText`, `images`, `userElement` and `assistantMessage`. While it is regenerated, it also has
  // `fallback`: the message that it had before.
  #turns = [];

  constructor({ onRegenerate }) {
    this.#element.onclick = (event) => {
      const isDoubleClick = event.detail > 1;
      if (event.target.matches(".again") && !isDoubleClick) onRegenerate();
    };
  }

  // The last turn, or undefined if there is none.
  get lastTurn() {
    return this.#turns.at(-1);
  }

  addTurn(userText, images, assistantMessage) {
    const userElement = document.createElement("article");
    userElement.className = "user";
    userElement.dir = "auto";
    userElement.append(...images.map(createThumbnail), userText);

    this.#element.append(userElement, assistantMessage.element);
    this.#turns.push({ userText, images, userElement, assistantMessage, fallback: null });
  }

  removeLastTurn() {
    const turn = this.#turns.pop();
    turn.userElement.remove();
    turn.assistantMessage.element.remove();
  }

  replaceLastMessage(assistantMessage) {
    const turn = this.lastTurn;
    turn.assistantMessage.element.replaceWith(assistantMessage.element);
    turn.assistantMessage = assistantMessage;
  }

  clear() {
    this.#turns = [];
    this.#element.replaceChildren();
  }

  setStreaming(isStreaming) {
    this.#element.classList.toggle("streaming", isStreaming);
  }

  // Returns the messages of a request for the last turn's assistant message.
  toApiMessages() {
    const messages = [];
    for (const turn of this.#turns) {
      messages.push({ role: "user", content: toApiContent(turn) });
      if (turn !== this.lastTurn) messages.push(turn.assistantMessage.toApiMessage());
    }
    return messages;
  }

  // Returns what would be left if the running request failed now: the turns, and any user input that has no output.
  snapshot() {
    const turns = [];
    let unansweredText = "";
    let unansweredImages = [];
    for (const turn of this.#turns) {
      const message = turn.fallback ?? turn.assistantMessage;
      if (message.hasStarted) {
        turns.push({ userText: turn.userText, images: turn.images, assistantState: message.state });
      } else {
        unansweredText = turn.userText;
        unansweredImages = turn.images;
      }
    }
    return { turns, unansweredText, unansweredImages };
  }

  // Adds the turns of a snapshot.
  restore(turns) {
    for (const turn of turns) {
      this.addTurn(turn.userText, turn.images ?? [], AssistantMessage.fromState(turn.assistantState));
    }
  }
}

function toApiContent({ userText, images }) {
  if (images.length === 0) return userText;
  const imageParts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return [...imageParts, { type: "text", text: userText }];
}
