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
let announced = null;

function announce(...findings) {
  // Only on a change, so that a screen reader does not repeat it every second, and its text can be selected.
  if (announced === JSON.stringify(findings)) return;
  announced = JSON.stringify(findings);
  const [[tone, headline]] = findings;
  const shown = ([own, title, detail, quote]) => el("div", own, el("strong", "", title), el("p", "", detail), quote ? quotation(quote) : null);
  byId("verdict").className = `verdict ${tone}`;
  byId("verdict").replaceChildren(...findings.map(shown));
  document.title = `${headline} · kvgate`;
}

function show(status) {
  const { service, digest } = status.contract;
  announce(...findingsOf(status));
  byId("observing").replaceChildren(...observingNote(status));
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

function lock(headline, detail) {
  sessionStorage.removeItem(KEY_ITEM);
  announce(["warn", headline, detail]);
  main.hidden = byId("pause").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

function lose(cause) {
  const since = heardAt ? ` The figures below are from ${timeOfDay(heardAt)}.` : "";
  announce(["bad", "The gateway is not answering", `${cause}${since} Retrying every second.`]);
  main.classList.add("stale");
}

async function poll() {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = key === null ? {} : { Authorization: `Bearer ${key}` };
  let reply, body;
  try {
    // Relative, so that it works under a proxy's prefix.
    reply = await fetch("status", { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
    body = await reply.json();
  } catch {
    body = null;
  }
  if (paused) return;
  if (reply?.status === 401 && key !== null) return lock("That key was refused", `${hintFor(key)} ${WHICH_KEY}`);
  if (reply?.status === 401) return lock("This page is for operators", `${WHICH_KEY} ${WITHOUT_A_KEY}`);
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
  if (!reply) return lose("It cannot be reached.");
  if (!reply.ok) return lose(`Its address gives HTTP ${reply.status}.`);
  if (!body?.classes) return lose("What its address gives is not its status.");
  heardAt = new Date();
  try {
    loads = [...loads.filter(([atMs]) => heardAt - atMs < HISTORY_MS), [heardAt.getTime(), loadOf(body)]];
    show(body);
  } catch (error) {
    // As after an upgrade of the gateway. The last verdict must not stand.
    announce(["bad", "This page cannot read the gateway's status", "Reload it."]);
    main.classList.add("stale");
    throw error;
  }
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = trimmedKey(byId("key").value);
  const flaw = flawOf(key);
  byId("key").value = "";
  if (flaw) return lock("That cannot be the key", `${flaw} ${WHICH_KEY}`);
  sessionStorage.setItem(KEY_ITEM, key);
  byId("unlock").hidden = true;
  announce(["idle", "Connecting", "Checking the key."]);
  poll();
});

byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  clearTimeout(timer);
  if (paused) announce(["idle", "Paused", `The figures below are from ${timeOfDay(heardAt)}.`]);
  else poll();
});

poll();
