// Shows a growing text as Markdown. The server parses it, and elements are built from its tree, never from markup.

import { fetchMarkdownTree } from "./api.js";
import { setUpCopyButton } from "./copy.js";
import { keepEndInView } from "./scroll.js";
import { getSetting } from "./settings.js";

const PARSE_INTERVAL_MS = 1000; // parsing takes time from the server's streams

const codeTemplate = document.querySelector("#code-block");

export class MarkdownView {
  #element;
  #text = "";
  #isComplete = false;
  #blocks = []; // the `json` and the `node` of each top-level block
  #numParsed = 0; // the characters that the blocks show
  #tail = new Text(); // the rest, as plain text
  #isParsing = false;
  #hasFailed = false;

  constructor(element) {
    this.#element = element;
    element.append(this.#tail);
  }

  // Shows a text that begins with the last one.
  show(text, { isComplete }) {
    this.#tail.appendData(text.slice(this.#text.length));
    this.#text = text;
    this.#isComplete = isComplete;

    if (isComplete) this.#hasFailed = false;
    if (!this.#isParsing && !this.#hasFailed) this.#parseUntilCurrent();
  }

  // Half a line may parse differently from the whole, so a text that is still growing is parsed up to its last line.
  get #parsableText() {
    if (this.#isComplete) return this.#text;
    return this.#text.slice(0, this.#text.lastIndexOf("\n") + 1);
  }

  async #parseUntilCurrent() {
    this.#isParsing = true;
    this.#element.classList.add("parsing");
    try {
      while (this.#parsableText.length > this.#numParsed) {
        const text = this.#parsableText;
        const tree = await fetchMarkdownTree(text, getSetting("key"));
        keepEndInView(() => this.#showTree(tree, text.length));
        if (!this.#isComplete) await new Promise((resolve) => setTimeout(resolve, PARSE_INTERVAL_MS));
      }
    } catch {
      this.#hasFailed = true; // the text is too long, or the server is gone, so the rest stays plain
    }
    this.#isParsing = false;
    this.#element.classList.remove("parsing");
  }

  // Blocks that have not changed stay, which keeps the reader's selection in them.
  #showTree(tree, numParsed) {
    const jsons = tree.map((block) => JSON.stringify(block));
    let numKept = 0;
    while (numKept < this.#blocks.length && this.#blocks[numKept].json === jsons[numKept]) numKept++;

    for (const block of this.#blocks.splice(numKept)) block.node.remove();
    for (let index = numKept; index < tree.length; index++) {
      const node = buildNode(tree[index]);
      this.#tail.before(node);
      this.#blocks.push({ json: jsons[index], node });
    }

    this.#numParsed = numParsed;
    this.#tail.data = this.#text.slice(numParsed);
  }
}

function buildNode(node) {
  if (typeof node === "string") return new Text(node);
  if (node.tag === "pre") return buildCodeBlock(node.children[0], node.language);

  const element = document.createElement(node.tag);
  for (const child of node.children) element.append(buildNode(child));
  if (node.start !== undefined) element.start = node.start;
  if (node.align) element.style.textAlign = node.align;
  if (node.href) {
    element.href = node.href;
    element.title = node.href;
    element.target = "_blank";
    element.rel = "noopener noreferrer";
  }
  return element;
}

function buildCodeBlock(code, language) {
  const block = codeTemplate.content.firstElementChild.cloneNode(true);
  const text = code.replace(/\n$/, ""); // pasted into a shell, the last line break would run the command
  block.querySelector(".language").textContent = language;
  block.querySelector("code").textContent = text;
  setUpCopyButton(block.querySelector("button"), () => text);
  return block;
}
