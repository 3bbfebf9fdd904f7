// The Copy buttons. Browsers offer the clipboard only over HTTPS and on loopback, so elsewhere they are hidden.

const COPIED_NOTICE_MS = 1500;

export function setUpCopyButton(button, getText) {
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    await navigator.clipboard.writeText(getText());
    button.textContent = "Copied";
    setTimeout(() => {
      button.textContent = "Copy";
    }, COPIED_NOTICE_MS);
  };
}
