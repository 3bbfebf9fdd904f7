// Keeps strings in the browser's storage. If that is forbidden or full, they last as long as the page.

class Store {
  #storageName; // looked up at each use, since even reading `window.localStorage` may throw
  #unsavedValues = new Map();

  constructor(storageName) {
    this.#storageName = storageName;
  }

  // Returns a value, or an empty string if there is none.
  get(key) {
    if (this.#unsavedValues.has(key)) return this.#unsavedValues.get(key);
    try {
      return window[this.#storageName].getItem(`longstride.${key}`) ?? "";
    } catch {
      return "";
    }
  }

  // Stores a value, and returns whether it will outlast the page.
  set(key, value) {
    try {
      window[this.#storageName].setItem(`longstride.${key}`, value);
      this.#unsavedValues.delete(key);
      return true;
    } catch {
      this.#unsavedValues.set(key, value);
      return false;
    }
  }
}

export const browserStore = new Store("localStorage");
export const tabStore = new Store("sessionStorage");
