// Small pieces of the page. Text only ever becomes text nodes, so no name can be read as markup.

const OFFERED = ["within_budget", "late", "reduced", "batch_lane", "refused", "failed"];
const HISTORY_MS = 120_000;
const SHORTEST_HISTORY_MS = 20_000;

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const words = (name) => name.replaceAll("_", " ");
const count = (number) => number?.toLocaleString("en") ?? "–";
const pill = (tone, text) => el("span", `pill ${tone}`, text);
const quiet = (text) => el("span", "quiet", text);
const timeOfDay = (date) => date.toLocaleTimeString("en-GB");

// Rounded down, so that a miss never reads as 95%.
const percent = (share) => (share === null ? "–" : `${Math.floor(1000 * share + 1e-9) / 10}%`);

const roughly = (share) => (share > 0 && share < 0.005 ? "<1%" : share < 1 && share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`);
const listed = (items) => new Intl.ListFormat("en-GB").format(items);

// A contract names no currency. A sum under 0.01 keeps two digits, so that a little never reads as nothing.
function money(amount) {
  const cents = { minimumFractionDigits: 2, maximumFractionDigits: 2, trailingZeroDisplay: "stripIfInteger" };
  return amount.toLocaleString("en", amount > 0 && amount < 0.01 ? { maximumSignificantDigits: 2 } : cents);
}

function duration(ms) {
  if (ms === null) return "–";
  return ms < 10_000 ? `${count(Math.round(ms))} ms` : `${(ms / 1000).toFixed(1)} s`;
}

// `parts` are [tone, amount] pairs, laid end to end. `mark` is a limit on the same scale.
function bar(parts, whole, mark = null) {
  const at = (amount) => `${whole ? (100 * amount) / whole : 0}%`;
  const shapes = [shape("rect", { class: "track", width: "100%", height: 8 })];
  let before = 0;
  for (const [tone, amount] of parts) {
    shapes.push(shape("rect", { class: tone, x: at(before), width: at(amount), height: 8 }));
    before += amount;
  }
  if (mark !== null) shapes.push(shape("line", { x1: at(mark), x2: at(mark), y1: -3, y2: 11 }));
  return shape("svg", { class: "bar", "aria-hidden": true }, ...shapes);
}

const legend = (entries) => el("div", "legend", ...entries.map(([tone, text]) => el("span", tone, text)));
const outcomeBar = (summary) => bar(OFFERED.map((outcome) => [outcome, summary[outcome]]), summary.offered);

function gauge(label, ms, budgetMs) {
  const tone = ms === null || budgetMs === null ? "idle" : ms > budgetMs ? "bad" : "good";
  const limit = quiet(budgetMs === null ? ", no budget" : ` of ${duration(budgetMs)}`);
  const heading = el("div", "spread", label, el("span", "", el("b", "", duration(ms)), limit));
  const drawn = budgetMs === null ? null : bar([[tone, ms ?? 0]], Math.max(1.25 * budgetMs, ms ?? 0), budgetMs);
  return el("div", `gauge ${tone}`, heading, drawn);
}

// `points` are [time in ms, value] pairs, oldest first.
function sparkline(points, leastTop) {
  const top = Math.max(leastTop, ...points.map(([, value]) => value));
  const [nowMs] = points.at(-1);
  const spanMs = Math.max(SHORTEST_HISTORY_MS, nowMs - points[0][0]);
  const xy = points.map(([atMs, value]) => [100 - (100 * (nowMs - atMs)) / spanMs, 100 - (100 * value) / top]);
  const frame = { class: "history", viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
  const area = [[xy[0][0], 100], ...xy, [100, 100]];
  return shape("svg", frame, shape("polygon", { points: area.join(" ") }), shape("polyline", { points: xy.join(" ") }));
}

// A diagnostic's carets would point at the wrong place once its line wraps, so what they point at is marked instead.
function quotation(text) {
  const lines = text.split("\n");
  const isCarets = (line = "") => /^ +\| +\^+$/.test(line);
  const shown = lines.flatMap((line, index) => {
    if (isCarets(line)) return [];
    const next = lines[index + 1];
    if (!isCarets(next)) return [`${line}\n`];
    const part = (from, to) => [...line].slice(from, to).join("");
    return [part(0, next.indexOf("^")), el("mark", "", part(next.indexOf("^"), next.length)), `${part(next.length)}\n`];
  });
  return el("pre", "", ...shown);
}

// `columns` maps each heading to its cells' class. A cell is its content, or a whole <td>.
// On a phone there is no row of headings, so each cell carries its own.
function table(columns, rows, whenEmpty) {
  if (!rows.length) return el("table", "", el("tr", "", el("th", "", whenEmpty)));
  const [headings, classes] = [Object.keys(columns), Object.values(columns)];
  const head = el("tr", "", ...headings.map((heading, index) => el("th", classes[index], heading)));
  const cell = (content, index) => {
    const node = content?.tagName === "TD" ? content : el("td", classes[index], content ?? "–");
    node.dataset.heading = headings[index];
    node.classList.toggle("empty", content === null);
    return node;
  };
  return el("table", "", el("thead", "", head), el("tbody", "", ...rows.map((row) => el("tr", "", ...row.map(cell)))));
}
