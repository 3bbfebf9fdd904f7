// One message of the assistant's on the page. Whatever the model writes goes into text nodes, never into markup.

import { setUpCopyButton } from "./copy.js";
import { MarkdownView } from "./markdown.js";
import { keepEndInView } from "./scroll.js";

const RENDER_INTERVAL_MS = 150; // rendering takes cores from a model that runs on the same machine
const TRUNCATED_NOTE = "cut off by the token limit or the context's end";
const NO_BREAK_SPACE = "\u00a0";

const template = document.querySelector("#assistant-message");

export class AssistantMessage {
  element = template.content.firstElementChild.cloneNode(true);

  // All that is needed to show the message again after a reload. Open tabs have stored it under these keys.
  state = {
    content: "",
    reasoning: "",
    reasoningTokens: 0,
    figures: [], // the texts of the stats line
    note: "interrupted", // why it is incomplete; a reload in mid-stream leaves it so
  };

  #contentView = new MarkdownView(this.#find(".text"));
  #reasoningNode = new Text();
  #finishReason = null;
  #renderTimer = null;

  constructor() {
    this.#find(".reasoning").append(this.#reasoningNode);
    setUpCopyButton(this.#find(".copy"), () => this.state.content);
  }

  static fromState(state) {
    const message = new AssistantMessage();
    Object.assign(message.state, state);
    message.finish(state.note);
    return message;
  }

  // Whether its first token has come.
  get hasStarted() {
    return this.state.figures.length > 0;
  }

  // Returns the message as a later request sends it back.
  toApiMessage() {
    return {
      role: "assistant",
      content: this.state.content,
      reasoning_content: this.state.reasoning,
    };
  }

  addChunk(chunk) {
    const choice = chunk.choices[0];
    if (!choice?.meta_info) return; // it has only the role, or is a keep-alive

    this.#scheduleRender();
    this.#finishReason = choice.finish_reason;
    this.state.content += choice.delta.content ?? "";
    this.state.reasoning += choice.delta.reasoning_content ?? "";
    this.state.reasoningTokens = chunk.usage.completion_tokens_details.reasoning_tokens;
    this.state.figures = formatStats(choice.meta_info);
  }

  // Ends the message. `note` says why it is incomplete, or is null.
  finish(note) {
    this.state.note = this.#finishReason === "length" ? TRUNCATED_NOTE : note;
    this.element.removeAttribute("aria-busy");
    this.#render();
  }

  #scheduleRender() {
    if (this.#renderTimer !== null) return;
    const delay = this.hasStarted ? RENDER_INTERVAL_MS : 0;
    this.#renderTimer = setTimeout(() => keepEndInView(() => this.#render()), delay);
  }

  #render() {
    clearTimeout(this.#renderTimer);
    this.#renderTimer = null;

    const { content, reasoning, reasoningTokens, figures, note } = this.state;
    const isStreaming = this.element.hasAttribute("aria-busy");
    this.#contentView.show(content, { isComplete: !isStreaming });
    appendNewText(this.#reasoningNode, reasoning);

    const label = isStreaming && !content ? "Thinking…" : "Thought for";
    this.#find("details").hidden = !reasoning;
    this.#find("summary").textContent = `${label} ${formatTokenCount(reasoningTokens)}`;

    const footerItems = figures.map((figure) => figure.replaceAll(" ", NO_BREAK_SPACE));
    if (note && !isStreaming) footerItems.push(note);
    this.#find(".stats").textContent = footerItems.join(" · ");
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

// Appending, unlike replacing, keeps the reader's selection.
function appendNewText(node, wholeText) {
  node.appendData(wholeText.slice(node.length));
}

// The server counts and times its own steps, so these figures do not depend on how the chunks travel.
function formatStats(metaInfo) {
  const stats = [formatTokenCount(metaInfo.completion_tokens)];
  if (metaInfo.decode_throughput) {
    stats.push(`${metaInfo.decode_throughput.toFixed(1)} tokens/s`);
  }
  if (metaInfo.spec_verify_ct) {
    const numDecodeTokens = metaInfo.completion_tokens - 1; // prefill gave the first
    const acceptLength = numDecodeTokens / metaInfo.spec_verify_ct;
    stats.push(`accept length ${acceptLength.toFixed(2)}`);
  }
  return stats;
}

function formatTokenCount(numTokens) {
  const unit = numTokens === 1 ? "token" : "tokens";
  return `${numTokens.toLocaleString("en")} ${unit}`;
}
