// The browser's storage. A browser may forbid it or have it full; values then last as long as the page.

class Store {
  #name;
  #unsaved = new Map();

  constructor(name) {
    this.#name = name;
  }

  get(key) {
    if (this.#unsaved.has(key)) return this.#unsaved.get(key);
    try {
      return window[this.#name].getItem(`longstride.${key}`) ?? "";
    } catch {
      return "";
    }
  }

  // Returns whether the value will outlast the page.
  set(key, value) {
    try {
      window[this.#name].setItem(`longstride.${key}`, value);
      this.#unsaved.delete(key);
      return true;
    } catch {
      this.#unsaved.set(key, value);
      return false;
    }
  }
}

export const browserStore = new Store("localStorage");
export const tabStore = new Store("sessionStorage");
