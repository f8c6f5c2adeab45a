// On a phone a figure fits the page, and a tap gives it a size at which its digits can be read.
addEventListener("click", ({ target }) => {
  if (target.matches(".bd-article img")) target.classList.toggle("enlarged");
});

// Each row of a table that does not fit becomes a card, in which each cell names its column.
addEventListener("DOMContentLoaded", () => {
  for (const table of document.querySelectorAll(".bd-article :is(table.table, .medlib table)")) {
    const names = [...table.rows[0].cells].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("td")) cell.dataset.column = names[cell.cellIndex];
    const frame = table.parentElement;
    // Squeezed between two other columns, prose would have one word on each line.
    const hasProse = [...table.querySelectorAll("td")].some((cell) => cell.textContent.length > 50);
    table.classList.toggle("cards", hasProse && names.length > 2);
    // A folded table has no width until it is opened.
    new ResizeObserver(() => {
      if (frame.scrollWidth > frame.clientWidth) table.classList.add("cards");
    }).observe(frame);
  }
});
