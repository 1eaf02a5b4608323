// The page is complete without this script, which adds picking, searching, copying, sorting and tooltips.
// Users' text is only ever set as textContent.

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const button = (textContent, onclick) => make("button", { type: "button", textContent, onclick });

const classes = JSON.parse(one("#classes").textContent);
const lineages = JSON.parse(one("#lineages").textContent);
const samples = JSON.parse(one("#samples").textContent)
  .flat()
  .map(([id, cluster, lineage, isDrawn, code, confidence, x, y, caption = ""]) => (
    { id, cluster, tags: lineages[lineage], isDrawn, trueClass: classes[code], confidence, x, y, caption }
  ));
const drawn = samples.filter((sample) => sample.isDrawn);
const levels = all("[name=level]");
const ownLevel = levels.find((level) => level.defaultChecked);
const [frame, sheet, ring] = [one("#window"), one("#sheet"), one("#ring")];
const [tip, search] = [one("#tip"), one("#search")];
const side = Number(sheet.dataset.side);
const narrow = matchMedia("(max-width: 900px)"); // where page.css turns rows into tall cards
let picked = null; // a cluster's tag: "3" in the result's own level, and "k24:3" in another
let found = null; // the sample that the search shows
let zoom = 1;

const tagOf = (sample) => sample.tags[levels.findIndex((level) => level.checked)];
const nameOf = (tag) => tag.split(":").reverse().join(" of ");
const levelOf = (tag) => levels.find((level) => tag.startsWith(`${level.value}:`)) ?? ownLevel;

// Picking a cluster

function pick(tag) {
  picked = tag;
  if (picked !== null) levelOf(picked).checked = true;
  document.body.classList.toggle("picking", picked !== null);
  for (const element of all("[data-cluster]")) {
    const isPicked = element.dataset.cluster.split(" ").includes(picked);
    element.classList.toggle("picked", isPicked);
    if (element.matches("button")) element.ariaPressed = isPicked;
  }
  for (const menu of all(".dot-plots select")) {
    const place = all("table", menu.parentNode).findIndex((plot) => one(".picked", plot));
    if (place >= 0) menu.selectedIndex = place;
    menu.onchange();
  }
  describePicked();
  all("[data-fold]").forEach(fold);
  spaceLabels();
}

// Beside the map, a copy of the cluster's row in the table.
function describePicked() {
  const card = one("#picked");
  card.replaceChildren();
  if (picked === null) return;
  const heading = make("h3", { textContent: `Cluster ${nameOf(picked)}` });
  heading.append(button("Clear", () => pick(null)));
  card.append(heading);
  const row = one(":is(#clusters, #levels) tr.picked");
  if (row) card.append(...all("em, td", row).map((cell) => cell.cloneNode(true)));
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-cluster]");
  if (!target || sheet.contains(target)) return;
  // A reader who clicks on a name, or drags over text, means to copy it. Nothing may move then.
  if (event.target.closest(".name, .caption, .copy")) return;
  if (!target.matches("button") && !getSelection().isCollapsed) return;
  const [tag] = target.dataset.cluster.split(" ");
  const isPicked = tag === picked;
  if (isPicked && target.matches("tr")) return;
  // Lists grow and shrink with the choice, so the page scrolls to keep the target in its place.
  const before = target.getBoundingClientRect().top;
  pick(isPicked ? null : tag);
  const place = placeOfPicked();
  if (place) centerOn(...place);
  if (target.checkVisibility()) scrollBy(0, target.getBoundingClientRect().top - before);
});
document.addEventListener("keydown", (event) => event.key === "Escape" && pick(null));

for (const menu of all(".dot-plots select")) {
  const plots = all("table", menu.parentNode);
  menu.onchange = () => plots.forEach((plot, place) => (plot.hidden = place !== menu.selectedIndex));
}

for (const level of levels) {
  level.onchange = () => {
    one("[name=colouring]").checked = true;
    pick(found && tagOf(found));
  };
}

// Copying

document.addEventListener("dblclick", (event) => {
  const name = event.target.closest(".name");
  if (name) getSelection().selectAllChildren(name); // A browser would stop at the dash in HLA-DRA.
});

// navigator.clipboard is missing from a page that is served over plain HTTP, and this is not.
document.addEventListener("click", ({ target }) => {
  if (!target.matches(".copy")) return;
  const field = make("textarea", { value: target.dataset.copy, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  target.classList.toggle("done", document.execCommand("copy"));
  field.remove();
  target.focus({ preventScroll: true });
  setTimeout(() => target.classList.remove("done"), 1500);
});

// Long tables and lists show their first rows and the picked cluster's, until they are unfolded.

function fold(list) {
  const rows = [...(list.tBodies?.[0] ?? list).children];
  const more = list.nextElementSibling;
  const isOpen = more.ariaExpanded === "true";
  // A table of markers opens with a few of each cluster, and gives way to the picked cluster's.
  const leads = all("[data-lead]", list);
  const most = list.matches(".cards") && narrow.matches ? 4 : list.dataset.fold;
  let first = leads.length && !one("[aria-sort]", list) ? leads : rows.slice(0, most);
  if (leads.length && one(".picked", list)) first = [];
  for (const row of rows) {
    row.hidden = !(isOpen || first.includes(row) || row.matches(".picked, [data-keep], :has(> .picked)"));
  }
  more.hidden = !isOpen && !rows.some((row) => row.hidden);
  more.textContent = isOpen ? "Show fewer" : `Show all ${rows.length.toLocaleString("en")}`;
}

for (const list of all("[data-fold]")) {
  const more = button("", () => {
    more.ariaExpanded = more.ariaExpanded !== "true";
    fold(list);
    if (more.ariaExpanded === "false") more.scrollIntoView({ block: "nearest" });
  });
  more.className = "more";
  list.after(more);
}

// Sorting

for (const control of all("[data-sort]")) {
  control.onclick = () => {
    const heading = control.parentNode;
    const table = heading.closest("table");
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    all("[aria-sort]", table).forEach((other) => (other.ariaSort = null));
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      return "value" in a.dataset && "value" in b.dataset
        ? a.dataset.value - b.dataset.value
        : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    };
    table.tBodies[0].append(...[...table.tBodies[0].rows].sort((a, b) => sign * compare(a, b)));
    fold(table);
  };
}

// The map

function sampleAt(event) {
  const box = sheet.getBoundingClientRect();
  let [nearest, least] = [null, event.pointerType === "touch" ? 24 : 12];
  for (const sample of drawn) {
    const distance = Math.hypot(
      box.left + (sample.x * box.width) / side - event.clientX,
      box.top + (sample.y * box.height) / side - event.clientY,
    );
    if (distance < least) [nearest, least] = [sample, distance];
  }
  return nearest;
}

function describe(sample) {
  const { id, caption, cluster, confidence, trueClass } = sample;
  const lines = [
    id,
    caption,
    `${cluster < 0 ? "in no cluster" : `cluster ${cluster}`}, confidence ${confidence.toFixed(2)}`,
    !ownLevel.checked && tagOf(sample) && `cluster ${nameOf(tagOf(sample))}`,
    trueClass !== undefined && `true class ${trueClass}`,
  ];
  return lines.filter(Boolean).join("\n");
}

// A label that would cover an earlier one is hidden. The picked cluster's goes first.
function spaceLabels() {
  const labels = all("b", sheet).filter((label) => label.checkVisibility());
  labels.sort((a, b) => b.matches(".picked") - a.matches(".picked"));
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const kept = [];
  boxes.forEach((box, place) => {
    const covers = (other) =>
      box.left < other.right && other.left < box.right && box.top < other.bottom && other.top < box.bottom;
    const isFree = !kept.some(covers);
    labels[place].style.visibility = isFree ? "" : "hidden";
    if (isFree) kept.push(box);
  });
}

// Places on the map are shares of its width and height.
function placeOfPicked() {
  const label = one("b.picked", sheet);
  return label && [label.style.left, label.style.top].map((percent) => parseFloat(percent) / 100);
}

function placeOfFound() {
  const isWanted = found && found.x !== null && (picked === null || found.tags.includes(picked));
  return isWanted ? [found.x / side, found.y / side] : null;
}

function centerOn(left, top) {
  frame.scrollTo(
    left * sheet.offsetWidth - frame.clientWidth / 2,
    top * sheet.offsetHeight - frame.clientHeight / 2,
  );
}

// Zooming enlarges the sheet inside its window, so that panning is ordinary scrolling.
for (const control of all("[data-zoom]")) {
  control.onclick = () => {
    const middle = placeOfFound() ?? placeOfPicked() ?? [
      (frame.scrollLeft + frame.clientWidth / 2) / sheet.offsetWidth,
      (frame.scrollTop + frame.clientHeight / 2) / sheet.offsetHeight,
    ];
    zoom = Math.min(16, Math.max(1, zoom * control.dataset.zoom));
    sheet.style.setProperty("--zoom", zoom);
    frame.classList.toggle("zoomed", zoom > 1);
    centerOn(...middle);
    spaceLabels();
  };
}

let dragged = 0; // pixels since the button went down
sheet.onpointerdown = () => (dragged = 0);
sheet.onpointermove = (event) => {
  if (event.pointerType !== "mouse" || !event.buttons) return;
  dragged += Math.hypot(event.movementX, event.movementY);
  frame.scrollBy(-event.movementX, -event.movementY);
};
sheet.onclick = (event) => dragged < 5 && pick(sampleAt(event) && tagOf(sampleAt(event)));
one(".choices").onchange = spaceLabels;
new ResizeObserver(spaceLabels).observe(frame);

// Finding a sample

function show(sample) {
  const hasPlace = sample.x !== null;
  const note = !sample.isDrawn && hasPlace ? "\nIt is not drawn, so the ring is on a sample near it." : "";
  one("#matches").prepend(make("p", { className: "found", textContent: describe(sample) + note }));
  found = sample;
  pick(tagOf(sample));
  ring.hidden = !hasPlace;
  ring.style.left = `${(100 * sample.x) / side}%`;
  ring.style.top = `${(100 * sample.y) / side}%`;
  if (hasPlace) centerOn(sample.x / side, sample.y / side);
}

search.oninput = () => {
  const [panel, typed] = [one("#matches"), search.value.trim()];
  panel.replaceChildren();
  ring.hidden = true;
  if (found && found.tags.includes(picked)) pick(null);
  found = null;
  if (!typed) return;
  const wanted = typed.toLowerCase();
  const exact = samples.filter(({ id }) => id.trim() === typed);
  const holdsIt = ({ id, caption }) => `${id}\n${caption}`.toLowerCase().includes(wanted);
  const matches = exact.length ? exact : samples.filter(holdsIt);
  if (matches.length === 1) return show(matches[0]);
  const count = `${matches.length.toLocaleString("en")} samples match.`;
  panel.append(make("p", { textContent: matches.length ? count : search.dataset.missing }));
  for (const sample of matches.slice(0, 5)) {
    panel.append(button(`${sample.id} ${sample.caption}`.trimEnd(), () => (panel.replaceChildren(), show(sample))));
  }
};

// Tooltips

function tipFor(event) {
  if (sheet.contains(event.target)) {
    const sample = sampleAt(event);
    return sample && describe(sample);
  }
  const target = event.target.closest("[data-tip], .name");
  if (!target?.dataset.tip) return target?.scrollWidth > target?.clientWidth && target.textContent;
  // A cell of a matrix or a dot plot takes its row's name from the row's label.
  const labels = target.closest("#confusion")?.querySelector(".rows");
  const label = labels?.children[target.style.gridRowStart - 1] ?? target.closest(".dots tr")?.cells[0];
  return (label ? `${label.textContent}\n` : "") + target.dataset.tip;
}

function showTip(event) {
  const text = tipFor(event);
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = event.clientY - tip.offsetHeight - 12;
  tip.style.translate = `${Math.min(event.clientX + 12, room)}px ${above > 0 ? above : event.clientY + 20}px`;
}

document.addEventListener("pointermove", showTip);
document.addEventListener("pointerup", showTip); // a tap
document.addEventListener("pointercancel", () => (tip.hidden = true)); // a swipe
document.addEventListener("wheel", () => (tip.hidden = true));

document.body.classList.add("has-script");
pick(null);
