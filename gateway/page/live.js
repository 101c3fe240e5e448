// Polls the status, and shows it or why it cannot be had.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const KEY_ITEM = "kvgate-admin-key";

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
let loads = [];
let heardAt = null;
let paused = false;
let timer = null;

function announce(tone, headline, detail) {
  const verdict = byId("verdict");
  verdict.className = `verdict ${tone}`;
  document.title = `${headline} · kvgate`;
  // Only on a change, so that a screen reader does not repeat it every second.
  [headline, detail].forEach((text, index) => {
    if (verdict.children[index].textContent !== text) verdict.children[index].textContent = text;
  });
}

function show(status) {
  const { service, digest, last_reload } = status.contract;
  const [tone, headline, detail] = verdictOf(status);
  const reload = last_reload?.outcome === "rejected" ? "\nThe last edit of the contract was rejected; the old one is in force." : "";
  announce(tone, headline, detail + reload);
  byId("service").textContent = service;
  byId("about").textContent = `contract ${digest.slice(0, 12)} · ${count(status.requests_in_flight)} in flight · ${timeOfDay(heardAt)}`;
  byId("window").textContent = `last ${Object.values(status.classes)[0].recent.window_s / 60} minutes`;
  byId("classes").replaceChildren(...Object.entries(status.classes).map(classCard));
  byId("queues").replaceChildren(...tiles(status, loads));
  byId("backends").replaceChildren(backendTable(status));
  byId("tenants").replaceChildren(tenantTable(status));
  byId("batch-jobs").hidden = !status.batches.unfinished;
  byId("stored").textContent = `${count(status.batches.unfinished)} unfinished, ${count(Math.ceil(status.batches.stored_bytes / 2 ** 20))} MiB stored`;
  byId("batches").replaceChildren(batchTable(status));
  byId("decisions").replaceChildren(decisionTable(status));
  main.hidden = byId("pause").hidden = false;
  main.classList.remove("stale");
}

function lock(message) {
  const refused = sessionStorage.getItem(KEY_ITEM) !== null;
  sessionStorage.removeItem(KEY_ITEM);
  announce("warn", refused ? "That key was refused" : "This page is for operators", message);
  main.hidden = byId("pause").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

function lose(cause) {
  const since = heardAt ? ` The figures below are from ${timeOfDay(heardAt)}.` : "";
  announce("bad", "The gateway is not answering", `${cause}${since} Retrying every second.`);
  main.classList.add("stale");
}

// A header is bytes, and the gateway reads them as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function poll() {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = key === null ? {} : { Authorization: `Bearer ${asBytes(key)}` };
  let reply, body;
  try {
    // Relative, so that it works under a proxy's prefix.
    reply = await fetch("status", { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
    body = await reply.json();
  } catch {
    body = null;
  }
  if (paused) return;
  if (reply?.status === 401) return lock(body?.error?.message ?? "");
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
  if (!body || !reply.ok) return lose(reply && !reply.ok ? `Its address gives HTTP ${reply.status}.` : "It cannot be reached.");
  heardAt = new Date();
  loads = [...loads.filter(([atMs]) => heardAt - atMs < HISTORY_MS), [heardAt.getTime(), loadOf(body)]];
  show(body);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  poll();
});

byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  clearTimeout(timer);
  if (paused) announce("idle", "Paused", `The figures below are from ${timeOfDay(heardAt)}.`);
  else poll();
});

poll();
