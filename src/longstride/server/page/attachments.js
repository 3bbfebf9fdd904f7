// The images that were pasted or dropped for the next message. An image is a data URL of the file as it came.

import { showProblem } from "./errors.js";
import { keepEndInView } from "./scroll.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_FILE_MIB = 32; // the server's limit
const THUMBNAIL_PIXELS = 384; // on the longer side

export class Attachments {
  #element = document.querySelector("#attachments");
  #images = [];

  constructor() {
    document.onpaste = (event) => this.#onPaste(event);
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    document.ondrop = (event) => this.#takeFiles(event, event.dataTransfer);
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    const buttons = images.map((image, index) => this.#createRemoveButton(image, index));
    keepEndInView(() => this.#element.replaceChildren(...buttons));
  }

  // Office programs copy a picture of the selected text along with it, and the text is what was meant.
  #onPaste(event) {
    const { types } = event.clipboardData;
    const isRichText = types.includes("text/plain") && types.includes("text/html");
    if (!isRichText) this.#takeFiles(event, event.clipboardData);
  }

  async #takeFiles(event, transfer) {
    const files = [...transfer.files];
    if (files.length === 0) return;
    event.preventDefault(); // the browser would leave the page to show a dropped file

    for (const file of files) {
      if (!IMAGE_TYPES.includes(file.type)) {
        showProblem(`${file.name} is not a PNG, JPEG, WebP or GIF image`);
      } else if (file.size > MAX_FILE_MIB * 2 ** 20) {
        showProblem(`${file.name} is larger than ${MAX_FILE_MIB} MiB`);
      } else {
        await this.#addFile(file);
      }
    }
  }

  async #addFile(file) {
    try {
      const image = await readDataUrl(file);
      this.images = [...this.#images, image];
    } catch {
      showProblem(`${file.name} cannot be read`);
    }
  }

  #createRemoveButton(image, index) {
    const button = document.createElement("button");
    button.type = "button";
    button.title = "Remove this image";
    button.append(createThumbnail(image));
    button.onclick = () => {
      this.images = this.#images.filter((_, other) => other !== index);
      document.querySelector("#message").focus();
    };
    return button;
  }
}

// Returns a canvas that shows an image. The page's security policy lets no <img> load a data URL.
export function createThumbnail(image) {
  const canvas = document.createElement("canvas");
  canvas.role = "img";
  canvas.ariaLabel = "An image";
  draw(canvas, image).catch(() => {}); // it stays blank, and the server says what is wrong with the file
  return canvas;
}

async function draw(canvas, image) {
  const text = atob(image.slice(image.indexOf(",") + 1));
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const bitmap = await createImageBitmap(new Blob([bytes]));

  const scale = THUMBNAIL_PIXELS / Math.max(bitmap.width, bitmap.height);
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
