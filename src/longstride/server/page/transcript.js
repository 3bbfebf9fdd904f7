// The turns of the conversation, and their elements on the page.

import { AssistantMessage } from "./assistant_message.js";

export class Transcript {
  #element = document.querySelector("#turns");

  // Each has `userText`, `userElement` and `assistantMessage`. While it is regenerated, it also has `fallback`: the
  // message that it had before.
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

  addTurn(userText, assistantMessage) {
    const userElement = document.createElement("article");
    userElement.className = "user";
    userElement.dir = "auto";
    userElement.textContent = userText;

    this.#element.append(userElement, assistantMessage.element);
    this.#turns.push({ userText, userElement, assistantMessage, fallback: null });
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
      messages.push({ role: "user", content: turn.userText });
      if (turn !== this.lastTurn) messages.push(turn.assistantMessage.toApiMessage());
    }
    return messages;
  }

  // Returns what would be left if the running request failed now: the turns, and any user text that has no output.
  snapshot() {
    const turns = [];
    let unansweredText = "";
    for (const turn of this.#turns) {
      const message = turn.fallback ?? turn.assistantMessage;
      if (message.hasStarted) {
        turns.push({ userText: turn.userText, assistantState: message.state });
      } else {
        unansweredText = turn.userText;
      }
    }
    return { turns, unansweredText };
  }

  // Adds the turns of a snapshot.
  restore(turns) {
    for (const turn of turns) {
      this.addTurn(turn.userText, AssistantMessage.fromState(turn.assistantState));
    }
  }
}
