// Keeps the conversation's end in view, unless the reader has scrolled away from it.

const END_PIXELS = 24;

const scroller = document.querySelector("#scroller");
let isFollowing = true;
let lastTop = 0;

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < END_PIXELS;

// The end also leaves the view when the window shrinks or the message box grows, which is not the reader's wish.
function noticeScroll() {
  if (isAtEnd()) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  noticeScroll();
}

// Makes a change to the page's layout.
export function following(change) {
  noticeScroll();
  change();
  if (isFollowing) scrollToEnd();
}

scroller.addEventListener("scroll", noticeScroll);
scroller.addEventListener("toggle", () => (isFollowing = isAtEnd()), { capture: true }); // reasoning is unfolded
new ResizeObserver(() => following(() => {})).observe(scroller);
