// Widgets ask MathJax 2's Hub to typeset them. Ours hold no maths, and the pages load MathJax 3.
window.addEventListener("DOMContentLoaded", () => {
  if (window.MathJax) window.MathJax.Hub ??= { Queue() {} };
});
