// The settings dialog. Requests use the saved settings, never what the form holds.

import { browserStore, tabStore } from "./storage.js";

const API_KEY = "key";

export const settingsDialog = document.querySelector("#settings");
const form = settingsDialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const valuesWhenOpened = new Map();

// Returns a saved setting by the name of its field. It is an empty string if there is none.
export function getSetting(name) {
  return storeFor(name).get(name);
}

export function openSettings(nameToFocus) {
  if (!settingsDialog.open) {
    for (const field of fields) {
      field.value = getSetting(field.name);
      valuesWhenOpened.set(field, field.value);
    }
    settingsDialog.showModal();
  }
  form.elements[nameToFocus]?.focus();
}

// The API key lasts only as long as the tab.
function storeFor(name) {
  return name === API_KEY ? tabStore : browserStore;
}

// Saves only the changed fields, since another tab may have saved the others in the meantime.
function saveSettings() {
  for (const field of fields) {
    if (field.value === valuesWhenOpened.get(field)) continue;
    const value = field.name === API_KEY ? field.value.trim() : field.value;
    storeFor(field.name).set(field.name, value);
  }
}

// The browser submits only a valid form, and Esc submits nothing.
form.addEventListener("submit", saveSettings);
