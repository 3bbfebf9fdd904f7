// The turns of the conversation, and their elements on the page.

import { AssistantMessage } from "./assistant_message.js";
import { createThumbnail } from "./attachments.js";
import { createEditor } from "./editor.js";

export class Transcript {
  #element = document.querySelector("#turns");

  // Each has `userText`, `images`, `userElement`, `editor` and `assistantMessage`. While it is regenerated, it also has
  // `fallback`: the message that it had before.
  #turns = [];
  #replacedTurns = null; // those that the last turn replaces, while it is an edit whose request is running
  #onEdit;

  constructor({ onRegenerate, onEdit }) {
    this.#onEdit = onEdit;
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

    const turn = { userText, images, userElement, assistantMessage, fallback: null };
    turn.editor = createEditor(userText, {
      mayBeBlank: images.length > 0,
      onSubmit: (newText) => this.#onEdit(turn, newText),
    });
    this.#appendTurn(turn);
  }

  // Replaces a turn, and all that follow it, by one with a new text. `endEdit` decides whether that lasts.
  beginEdit(turn, newText, assistantMessage) {
    this.#replacedTurns = this.#turns.splice(this.#turns.indexOf(turn));
    this.#replacedTurns.forEach(removeElements);
    this.addTurn(newText, turn.images, assistantMessage);
  }

  endEdit({ isKept }) {
    if (!isKept) {
      this.removeLastTurn();
      for (const turn of this.#replacedTurns) this.#appendTurn(turn);
    }
    this.#replacedTurns = null;
  }

  removeLastTurn() {
    removeElements(this.#turns.pop());
  }

  replaceLastMessage(assistantMessage) {
    const turn = this.lastTurn;
    turn.assistantMessage.element.replaceWith(assistantMessage.element);
    turn.assistantMessage = assistantMessage;
  }

  clear() {
    this.#turns = [];
    this.#replacedTurns = null;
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
  // Open tabs have stored these turns, so their keys must keep their names.
  snapshot() {
    const turns = [];
    let unansweredText = "";
    let unansweredImages = [];

    let lastingTurns = this.#turns;
    if (this.#replacedTurns) {
      lastingTurns = [...this.#turns.slice(0, -1), ...this.#replacedTurns];
      unansweredText = this.lastTurn.userText;
    }
    for (const turn of lastingTurns) {
      const message = turn.fallback ?? turn.assistantMessage;
      if (message.hasStarted) {
        turns.push({ question: turn.userText, images: turn.images, answer: message.state });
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
      this.addTurn(turn.question, turn.images ?? [], AssistantMessage.fromState(turn.answer));
    }
  }

  #appendTurn(turn) {
    this.#element.append(turn.userElement, turn.editor, turn.assistantMessage.element);
    this.#turns.push(turn);
  }
}

function removeElements(turn) {
  turn.userElement.remove();
  turn.editor.remove();
  turn.assistantMessage.element.remove();
}

function toApiContent({ userText, images }) {
  if (images.length === 0) return userText;
  const imageParts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return [...imageParts, { type: "text", text: userText }];
}
