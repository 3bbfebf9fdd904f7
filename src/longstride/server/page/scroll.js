// Keeps the conversation's end in view, unless the reader has scrolled away from it.

const END_TOLERANCE_PIXELS = 24;

const scroller = document.querySelector("#scroller");
let isFollowingEnd = true;
let lastScrollTop = 0;

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  updateFollowing();
}

// Runs a function that changes the page's layout, and then scrolls to the end if the reader is following it.
export function keepEndInView(changeLayout) {
  updateFollowing();
  changeLayout();
  if (isFollowingEnd) scrollToEnd();
}

function isAtEnd() {
  const pixelsBelow = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  return pixelsBelow < END_TOLERANCE_PIXELS;
}

// Only scrolling up stops the following. The end also leaves the view when the window shrinks or the message box grows.
function updateFollowing() {
  if (isAtEnd()) {
    isFollowingEnd = true;
  } else if (scroller.scrollTop < lastScrollTop) {
    isFollowingEnd = false;
  }
  lastScrollTop = scroller.scrollTop;
}

// A reader who unfolds some reasoning wants to stay there.
function onReasoningToggled() {
  isFollowingEnd = isAtEnd();
}

function onResized() {
  updateFollowing();
  if (isFollowingEnd) scrollToEnd();
}

scroller.addEventListener("scroll", updateFollowing);
scroller.addEventListener("toggle", onReasoningToggled, { capture: true });
new ResizeObserver(onResized).observe(scroller);
