// One answer on the page. Whatever the model writes goes into text nodes.

import { following } from "./scroll.js";

const PAINT_MS = 150; // painting takes cores from a model that runs on the same machine
const CUT_OFF = "cut off by the token limit or the context's end";

export class Answer {
  element = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
  // All that is needed to show it again after a reload.
  state = { content: "", reasoning: "", reasoningTokens: 0, figures: [], note: "interrupted" };
  #text = this.#find(".text").appendChild(new Text());
  #reasoning = this.#find(".reasoning").appendChild(new Text());
  #finishReason = null;
  #timer = null;

  constructor() {
    const copy = this.#find(".copy");
    copy.hidden = !navigator.clipboard;
    copy.onclick = async () => {
      await navigator.clipboard.writeText(this.state.content);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy"), 1500);
    };
  }

  static restored(state) {
    const answer = new Answer();
    Object.assign(answer.state, state);
    answer.end(state.note);
    return answer;
  }

  get begun() {
    return this.state.figures.length > 0;
  }

  get message() {
    return { role: "assistant", content: this.state.content, reasoning_content: this.state.reasoning };
  }

  add({ choices, usage }) {
    const { delta, finish_reason, meta_info } = choices[0] ?? {};
    if (!meta_info) return; // the opening, or a keep-alive
    this.#timer ??= setTimeout(() => following(() => this.#paint()), this.begun ? PAINT_MS : 0);
    this.#finishReason = finish_reason;
    this.state.content += delta.content ?? "";
    this.state.reasoning += delta.reasoning_content ?? "";
    this.state.reasoningTokens = usage.completion_tokens_details.reasoning_tokens;
    // The server counts and times its own steps, so these do not depend on how the events travel.
    const { completion_tokens: tokens, decode_throughput: speed, spec_verify_ct: steps } = meta_info;
    this.state.figures = [
      count(tokens),
      speed && `${speed.toFixed(1)} tokens/s`,
      steps && `accept length ${((tokens - 1) / steps).toFixed(2)}`,
    ].filter(Boolean);
  }

  end(note) {
    this.state.note = this.#finishReason === "length" ? CUT_OFF : note;
    this.element.removeAttribute("aria-busy");
    this.#paint();
  }

  #paint() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const { content, reasoning, reasoningTokens, figures, note } = this.state;
    const isBusy = this.element.hasAttribute("aria-busy");
    this.#text.appendData(content.slice(this.#text.length));
    this.#reasoning.appendData(reasoning.slice(this.#reasoning.length));
    this.#find("details").hidden = !reasoning;
    this.#find("summary").textContent = `${isBusy && !content ? "Thinking…" : "Thought for"} ${count(reasoningTokens)}`;
    const footer = figures.map((figure) => figure.replaceAll(" ", "\u00a0"));
    if (note && !isBusy) footer.push(note);
    this.#find(".figures").textContent = footer.join(" · ");
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

function count(tokens) {
  return `${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`;
}
