// Each section of the page, from the JSON of /kvgate/status.

const QUEUES = {
  admission: ["Admission", "waiting to start"],
  prefill: ["Prefill", "reading prompts"],
  decode: ["Decode", "writing replies"],
};
const FAULTS = {
  admission: "in admission: a limit on waiting or on size turns requests away, or cuts them",
  prefill: "in prefill: prompts take too long to read, so requests are late or turned away",
  decode: "in decode: replies come too slowly, or leave no room for more",
  kv: "for want of KV blocks: requests are refused, cut or held too long because the pool is full",
  backend: "because a backend is down or failing",
};
const SESSIONS_FULL = "in admission: new sessions are turned away, so that those under way can finish";
const STATES = {
  loading: ["warn", "Loading", "Requests are refused until the model has loaded."],
  restarting: ["bad", "An engine is restarting", "Its requests are routed or refused until it is back."],
  draining: ["warn", "Shutting down", "Running requests finish, and new ones are refused."],
  failed: ["bad", "The gateway has failed", "It refuses requests and should be replaced. Its log has the cause."],
};

// A tenant's summary has no sessions.
const isBreaking = (summary) => summary.sessions?.error_budget_left < 0;
const isShort = (summary) => summary.offered > 0 && summary.error_budget_left < 0;
const isMissed = (summary) => isShort(summary) || isBreaking(summary);
const toneOf = (summary) => (!summary.offered ? "idle" : isMissed(summary) ? "bad" : "good");

// Over the classes that miss their promise: how many misses each stage had, and the stage with most.
function blame(status) {
  const missed = Object.entries(status.classes).filter(([, { recent }]) => isMissed(recent));
  const inStage = (stage) => sum(missed.map(([, { recent }]) => recent.missed_in[stage]));
  const misses = Object.fromEntries(Object.keys(FAULTS).map((stage) => [stage, inStage(stage)]));
  const worst = missed.length ? Object.keys(misses).reduce((a, b) => (misses[b] > misses[a] ? b : a)) : null;
  return { missed, misses, worst };
}

function faultOf({ missed, misses, worst }) {
  const all = sum(Object.values(misses));
  const refused = sum(missed.map(([, { recent }]) => recent.sessions.refused));
  const breaks = missed
    .filter(([, { recent }]) => isBreaking(recent))
    .map(([name, { recent: { sessions } }]) => `In ${name}, ${count(sessions.broken)} of ${count(sessions.begun)} sessions broke midway. `);
  const [most, where] = 2 * refused > all ? [refused, SESSIONS_FULL] : [misses[worst], FAULTS[worst]];
  return `${breaks.join("")}${count(most)} of ${count(all)} misses happened ${where}.`;
}

function verdictOf(status) {
  if (Object.hasOwn(STATES, status.state)) return STATES[status.state];
  const blamed = blame(status);
  if (blamed.worst) return ["bad", `The promise is missed for ${blamed.missed.map(([name]) => name).join(", ")}`, faultOf(blamed)];
  const summaries = Object.values(status.classes).map(({ recent }) => recent);
  const [offered, kept] = ["offered", "within_budget"].map((key) => sum(summaries.map((summary) => summary[key])));
  if (!offered) return ["idle", "No recent traffic", "No request has tested the promise lately."];
  return ["good", "The promise holds", `${count(kept)} of ${count(offered)} requests were served whole and within budget.`];
}

function sessionGauge({ live, paused, kept_tokens }, recent) {
  const { begun, refused, broken } = recent.sessions;
  if (!(live || begun || refused)) return null;
  const tone = !begun ? "idle" : isBreaking(recent) ? "bad" : "good";
  return el(
    "div",
    `gauge sessions ${tone}`,
    el("div", "spread", "Sessions", el("span", "", el("b", "", `${count(broken)} broken`), quiet(` of ${count(begun)} begun`))),
    bar([["good", begun - broken], ["bad", broken]], begun),
    el("div", "quiet", `${count(refused)} first turns got sessions_full; other refusals are not counted here`),
    el("div", "quiet", `${count(live)} live, ${count(paused)} paused with ${count(kept_tokens)} tokens`),
  );
}

function classCard([name, { budget, recent, sessions }]) {
  const tone = toneOf(recent);
  const outcomes = OFFERED.filter((outcome) => recent[outcome]);
  return el(
    "article",
    "card",
    el("div", "spread", el("h3", "", name), pill(tone, { idle: "no traffic", good: "kept", bad: "missed" }[tone])),
    el("div", recent.offered && !isShort(recent) ? "good" : tone, el("span", "figure", percent(recent.attainment)), " ", quiet("within budget; 95% is promised")),
    outcomeBar(recent),
    legend(outcomes.map((outcome) => [outcome, `${count(recent[outcome])} ${words(outcome)}`])),
    gauge("p95 first token", recent.p95_ttft_ms, budget.p95_ttft_ms),
    gauge("p95 per token", recent.p95_tpot_ms, budget.p95_tpot_ms),
    sessionGauge(sessions, recent),
  );
}

// What the tiles show: each queue over all backends, and the fullest pool.
function loadOf(status) {
  const backends = Object.values(status.backends);
  const names = [...Object.keys(QUEUES), "swapped"];
  const queues = names.map((queue) => [queue, sum(backends.map((each) => each.queues[queue]))]);
  return { ...Object.fromEntries(queues), kv: Math.max(0, ...backends.map((each) => each.kv.pressure_percent)) };
}

function tiles(status, history) {
  const { misses, worst } = blame(status);
  const [, load] = history.at(-1);
  const tile = (stage, title, figure, caption, leastTop) => {
    const missed = `${count(misses[stage])} ${misses[stage] === 1 ? "miss" : "misses"}`;
    return el(
      "article",
      stage === worst ? "card at-fault bad" : "card info",
      el("div", "spread", el("h3", "", title), misses[stage] ? pill(stage === worst ? "bad" : "idle", missed) : null),
      el("div", "", el("span", "figure", figure), " ", quiet(caption)),
      sparkline(history.map(([atMs, then]) => [atMs, then[stage]]), leastTop),
    );
  };
  const guard = status.contract.kv_guard_percent;
  const canSwap = Object.values(status.backends).some(({ kv }) => kv.host);
  return [
    ...Object.entries(QUEUES).map(([queue, [title, caption]]) => tile(queue, title, count(load[queue]), caption, 4)),
    ...(canSwap ? [tile("swapped", "Swapped", count(load.swapped), "paused in host memory", 4)] : []),
    tile("kv", "KV pressure", `${Math.round(load.kv)}%`, guard === null ? "no guard" : `guard at ${guard}%`, 100),
  ];
}

function backendRow(name, className, { model, state, last_failure, queues, kv }) {
  const isUp = state === "ready" || state === "up";
  const note = isUp ? model : (last_failure ?? model);
  const isSized = kv.total_blocks !== null;
  const room = isSized ? `${count(kv.free_blocks)} free` : "size unknown";
  const blocks = `${count(kv.held_blocks)} held, ${count(kv.cached_blocks)} cached, ${room}`;
  const pool = isSized ? bar([["info", kv.held_blocks], ["cached", kv.cached_blocks]], kv.total_blocks) : null;
  const host = kv.host && `host: ${count(kv.host.held_blocks)} held, ${count(kv.host.cached_blocks)} cached`;
  return [
    el("td", className, name, note ? el("div", "quiet", note) : null),
    pill(isUp ? "good" : state === "loading" ? "warn" : "bad", state),
    [...Object.keys(QUEUES), ...(host ? ["swapped"] : [])].map((queue) => count(queues[queue])).join(" / "),
    el("div", "", pool, quiet(blocks), host ? el("div", "quiet", host) : null),
  ];
}

function backendTable(status) {
  const rows = Object.entries(status.backends).flatMap(([name, backend]) => {
    const replicas = backend.replicas?.length > 1 ? backend.replicas : [];
    return [backendRow(name, "name", backend), ...replicas.map((each) => backendRow(each.name, "name replica", each))];
  });
  return table({ Backend: "name", State: "", Queues: "number", "KV blocks": "tight" }, rows, "No backends.");
}

function tightestQuota(quotas = {}) {
  const used = ({ limit, remaining }) => 1 - Math.max(0, remaining) / limit;
  const [tightest] = Object.entries(quotas).sort(([, a], [, b]) => used(b) - used(a));
  return tightest ? `${Math.round(100 * used(tightest[1]))}% of ${words(tightest[0].replace("_per_", "/").replace("minute", "min"))}` : null;
}

function tenantTable(status) {
  const asked = ({ recent }) => (recent ? recent.offered + recent.rejected : 0);
  const rows = Object.entries(status.tenants)
    .filter(([, tenant]) => asked(tenant))
    .sort(([, a], [, b]) => asked(b) - asked(a))
    .map(([name, { recent, quotas }]) => [
      name,
      count(recent.offered),
      el("td", `number ${toneOf(recent)}`, percent(recent.attainment)),
      outcomeBar(recent),
      count(recent.rejected),
      tightestQuota(quotas),
    ]);
  const columns = { Tenant: "name", Offered: "number", "In budget": "number", Outcomes: "", Rejected: "number", Quota: "tight" };
  return table(columns, rows, "No tenant has called lately.");
}

function batchTable(status) {
  const rows = status.batches.jobs.map(({ id, tenant, status, held_by, request_counts: { total, completed, failed } }) => [
    el("div", "", tenant, label(id)),
    pill(held_by ? "warn" : "info", held_by ? `held: ${words(held_by)}` : words(status)),
    el("div", "", bar([["good", completed], ["bad", failed]], total || 1), quiet(`${count(completed + failed)} of ${count(total)} lines`)),
    count(failed),
  ]);
  return table({ "Tenant and job": "name", Status: "", Progress: "", Failed: "number" }, rows, "No job is running.");
}

// Cut short by the style alone, so that all of it is copied, found and shown on hovering.
const label = (text) => Object.assign(el("div", "quiet label", text), { title: text });

function decisionTable(status) {
  const rows = status.decisions.map((each) => [
    timeOfDay(new Date(1000 * each.arrived_at)),
    el("div", "", each.tenant ?? "–", label(each.request_id)),
    each.class,
    count(each.prompt_tokens),
    each.decision && pill(each.decision, each.decision),
    pill(each.outcome, words(each.outcome)),
    duration(each.ttft_ms),
    each.reason && el("div", "", el("code", "", each.reason), " ", quiet((each.message ?? each.rule ?? "").replaceAll("`", ""))),
  ]);
  const who = { Arrived: "number", "Tenant and request": "name", Class: "", Prompt: "number" };
  return table({ ...who, Decision: "", Outcome: "", "First token": "number", Why: "why" }, rows, "No request has ended yet.");
}
