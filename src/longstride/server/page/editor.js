// The Edit button below a sent message, and the form that it opens.

const template = document.querySelector("#editor");

// Returns its element. The form stays open after `onSubmit`, so the new text is still there if the request fails.
export function createEditor(sentText, { mayBeBlank, onSubmit }) {
  const editor = template.content.firstElementChild.cloneNode(true);
  const form = editor.querySelector("form");
  const box = editor.querySelector("textarea");

  editor.querySelector(".edit").onclick = () => {
    box.value = sentText;
    editor.classList.add("open");
    box.focus();
  };
  form.onreset = () => editor.classList.remove("open");
  form.onsubmit = (event) => {
    event.preventDefault();
    if (mayBeBlank || box.value.trim()) onSubmit(box.value);
  };
  return editor;
}
