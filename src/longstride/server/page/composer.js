// The message box and its button, which sends a message, or stops the one that is streaming.

import { Attachments } from "./attachments.js";
import { keepEndInView } from "./scroll.js";
import { settingsDialog } from "./settings.js";

const DOUBLE_TAP_MS = 300;
const COMPOSITION_KEY_CODE = 229;

export class Composer {
  attachments = new Attachments();
  #form = document.querySelector("#composer");
  #box = document.querySelector("#message");
  #button = document.querySelector("#send");
  #isStreaming = false;
  #lastPressTime = -Infinity; // of the button, if nothing was typed since
  #onSend;
  #onStop;

  constructor({ onSend, onStop }) {
    this.#onSend = onSend;
    this.#onStop = onStop;
    this.#form.onsubmit = (event) => this.#submit(event);
    this.#button.onclick = (event) => this.#ignoreDoublePress(event);
    this.#box.oninput = () => this.#onInput();
    this.#box.onkeydown = (event) => this.#sendOnEnter(event);
    document.onkeydown = (event) => this.#stopOnEscape(event);
  }

  // The text that has been typed and not sent.
  get draft() {
    return this.#box.value;
  }

  set draft(text) {
    this.#box.value = text;
    this.#fitBoxToText();
  }

  setStreaming(isStreaming) {
    this.#isStreaming = isStreaming;
    this.#button.textContent = isStreaming ? "Stop" : "Send";
  }

  focus() {
    this.#box.focus();
  }

  #submit(event) {
    event.preventDefault();
    if (this.#isStreaming) {
      this.#onStop();
      return;
    }

    const text = this.draft;
    const images = this.attachments.images;
    if (!text.trim() && images.length === 0) return;
    this.draft = "";
    this.attachments.images = [];
    this.#onSend(text, images);
  }

  // The button turns from Send to Stop and back, so the second half of a double click would undo the first.
  #ignoreDoublePress(event) {
    const isDoubleClick = event.detail > 1;
    const isDoubleTap = event.timeStamp - this.#lastPressTime < DOUBLE_TAP_MS;
    if (isDoubleClick || isDoubleTap) {
      event.preventDefault();
    } else {
      this.#lastPressTime = event.timeStamp;
    }
  }

  #onInput() {
    this.#lastPressTime = -Infinity;
    this.#fitBoxToText();
  }

  #sendOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;

    // A touch keyboard has no Shift+Enter, so there Enter starts a line.
    if (matchMedia("(pointer: coarse)").matches) return;

    event.preventDefault();
    if (!this.#isStreaming && !event.repeat) this.#form.requestSubmit();
  }

  #stopOnEscape(event) {
    if (event.key !== "Escape" || event.repeat) return;
    if (isComposing(event) || settingsDialog.open) return; // there Esc cancels something else
    this.#onStop();
  }

  #fitBoxToText() {
    keepEndInView(() => {
      this.#box.style.height = "auto";
      this.#box.style.height = `${this.#box.scrollHeight}px`;
    });
  }
}

// Safari ends an input method's composition before the key's event, so there only the key code tells.
function isComposing(event) {
  return event.isComposing || event.keyCode === COMPOSITION_KEY_CODE;
}
