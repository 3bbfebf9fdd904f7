// The settings dialog. Requests use what was saved, never what the form holds.

import { browserStore, tabStore } from "./storage.js";

export const dialog = document.querySelector("#settings");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const shown = new Map(); // each field's value when the dialog opened

const storeFor = (name) => (name === "key" ? tabStore : browserStore);

export function setting(name) {
  return storeFor(name).get(name);
}

export function openSettings(focusedName) {
  if (!dialog.open) {
    for (const field of fields) {
      field.value = setting(field.name);
      shown.set(field, field.value);
    }
    dialog.showModal();
  }
  form.elements[focusedName]?.focus();
}

// Only a valid form is submitted, and Esc submits nothing. Another tab may have saved the fields left unchanged here.
form.addEventListener("submit", () => {
  for (const field of fields) {
    if (field.value === shown.get(field)) continue;
    storeFor(field.name).set(field.name, field.name === "key" ? field.value.trim() : field.value);
  }
});
