"use strict";

const body = document.querySelector("tbody");
const ranked = body ? [...body.rows] : [];
const headings = [...document.querySelectorAll("#variants thead th")];
const words = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const descending = heading.getAttribute("aria-sort") === "ascending";
  const numeric = heading.classList.contains("number");
  const valueOf = (row) => {
    const text = row.cells[heading.cellIndex].dataset.value;
    if (text === undefined || !numeric) return text;
    // Python writes "inf" and "nan", and an error that is either is the worst there is.
    return Number.isNaN(Number(text)) ? Number.MAX_VALUE : Number(text);
  };
  // Always from the ranked order, so that equal values keep it.
  const keyed = ranked.map((row) => [valueOf(row), row]);
  keyed.sort(([a], [b]) => {
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return (numeric ? a - b : words.compare(a, b)) * (descending ? -1 : 1);
  });
  for (const [, row] of keyed) body.append(row);
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

async function copy(button) {
  const code = button.nextElementSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.title);
  } catch {
    // There is no clipboard API over plain HTTP or in a sandboxed frame, as in MLflow's viewer.
    code.textContent = code.title;
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function showTip({ target, clientX, clientY }) {
  const tip = document.getElementById("tip");
  tip.hidden = !target.matches(".dot");
  if (tip.hidden) return;
  // Tied variants often lie on one spot, where only the topmost could be pointed at.
  const under = document.elementsFromPoint(clientX, clientY).filter((each) => each.matches(".dot"));
  const tips = [...new Set([target, ...under])].map((each) => each.getAttribute("aria-label"));
  if (tips.length > 4) tips.splice(3, Infinity, `and ${tips.length - 3} more`);
  tip.textContent = tips.join("\n\n");
  const dot = target.getBoundingClientRect();
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 4;
  const above = dot.top - tip.offsetHeight - 6;
  tip.style.left = Math.max(4, Math.min(dot.left - tip.offsetWidth / 2, rightmost)) + "px";
  tip.style.top = (above < 4 ? dot.bottom + 6 : above) + "px";
}

for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));
for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", () => copy(button));
}
document.addEventListener("pointerover", showTip);
