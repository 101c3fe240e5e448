// Each section of the page, from the JSON of /kvgate/status.

const QUEUES = {
  admission: ["Admission", "waiting to start"],
  prefill: ["Prefill", "reading prompts"],
  decode: ["Decode", "writing replies"],
};
const WOULD_HAVE = { accept: "accepted", delay: "delayed", reduce: "reduced", route: "routed", refuse: "refused" };

const wouldHave = (would) => Object.keys(WOULD_HAVE).filter((decision) => would[decision]);

function observingNote(status) {
  const observed = Object.entries(status.classes).filter(([, { mode }]) => mode === "observe");
  if (!observed.length) return [];
  const total = (key) => sum(observed.map(([, { would }]) => would[key]));
  const changes = Object.keys(WOULD_HAVE)
    .filter((decision) => decision !== "accept" && total(decision))
    .map((decision) => `${WOULD_HAVE[decision]} ${count(total(decision))}`);
  const effect = `Of ${count(total("observed"))} recent requests, enforcing would have ${changes.length ? listed(changes) : "changed none"}.`;
  const meaning = "Nothing is delayed, cut, routed or refused for load, size or quota.";
  const names = listed(observed.map(([name]) => name));
  return [el("strong", "", `Only observing ${names}`), el("p", "", total("observed") ? `${meaning} ${effect}` : meaning)];
}

function observedGauges({ would, forecast }) {
  if (!would.observed) return null;
  const decisions = wouldHave(would);
  const { median_ratio, within_2x, requests } = forecast;
  return el(
    "div",
    "observed",
    el("div", "", "Enforcing would have"),
    bar(decisions.map((decision) => [decision, would[decision]]), would.observed),
    legend(decisions.map((decision) => [decision, `${WOULD_HAVE[decision]} ${count(would[decision])}`])),
    requests
      ? el(
          "div",
          `gauge ${within_2x < 0.5 ? "warn" : "info"}`,
          el("div", "spread", "Forecasts within 2×", el("span", "", el("b", "", roughly(within_2x)), quiet(` of ${count(requests)}`))),
          el("div", "quiet", `The median first token took ${Number(median_ratio.toPrecision(2))}× its forecast`),
        )
      : null,
  );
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

function classCard([name, { mode, budget, recent, sessions, would, forecast }]) {
  const [tone, isObserved] = [toneOf(recent), mode === "observe"];
  const outcomes = OFFERED.filter((outcome) => recent[outcome]);
  const isShutOut = isMostlyRejected(recent) && !isMissed(recent);
  const state = isShutOut ? pill("bad", "rejected") : pill(tone, { idle: "no traffic", good: "kept", bad: "missed" }[tone]);
  const figureTone = !recent.offered ? "idle" : isShort(recent) ? "bad" : "good";
  const rejected = recent.rejected ? [["rejected", `${count(recent.rejected)} rejected, not counted`]] : [];
  return el(
    "article",
    "card",
    el("div", "spread", el("h3", "", name), el("span", "pills", isObserved ? pill("info", "observed") : null, state)),
    el("div", figureTone, el("span", "figure", percent(recent.attainment)), " ", quiet("within budget; 95% is promised")),
    outcomeBar(recent),
    legend([...outcomes.map((outcome) => [outcome, `${count(recent[outcome])} ${words(outcome)}`]), ...rejected]),
    gauge("p95 first token", recent.p95_ttft_ms, budget.p95_ttft_ms),
    gauge("p95 per token", recent.p95_tpot_ms, budget.p95_tpot_ms),
    sessionGauge(sessions, recent),
    isObserved ? observedGauges({ would, forecast }) : null,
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

// The quota that is nearest its limit, and always the month's spending.
function quotaCell({ cost_per_month: spending, ...quotas } = {}) {
  const used = ({ limit, remaining }) => (Number(limit) ? 1 - Math.max(0, remaining) / limit : 1);
  const part = (quota, text) => el("span", used(quota) >= 1 ? "spent bad" : "", text);
  const [[name, tightest] = []] = Object.entries(quotas).sort(([, a], [, b]) => used(b) - used(a));
  const unit = name?.replace("max_concurrent_requests", "concurrency").replace("_per_", "/").replace("minute", "min");
  const parts = [
    tightest && part(tightest, `${roughly(used(tightest))} of ${words(unit)}`),
    spending && part(spending, `${money(spending.limit - spending.remaining)} of ${money(spending.limit)} spent this month`),
  ].filter(Boolean);
  return parts.length ? el("span", "", ...parts.flatMap((each) => [" · ", each]).slice(1)) : null;
}

function tenantTable(status) {
  const flag = isOverloaded(status) ? ["bad", "causes the overload"] : ["idle", "over its share"];
  const rows = Object.entries(status.tenants)
    .filter(([, { recent }]) => recent && (recent.work_share || askedOf(recent)))
    .sort(([, { recent: a }], [, { recent: b }]) => b.work_share - a.work_share || askedOf(b) - askedOf(a))
    .map(([name, { recent, quotas }]) => {
      const isDominant = name === status.dominant_tenant;
      const share = bar([[isDominant && flag[0] === "bad" ? "bad" : "info", recent.work_share]], 1, recent.fair_share || null);
      return [
        el("div", "", name, ...(isDominant ? [" ", pill(...flag)] : [])),
        el("div", "share", el("span", "", roughly(recent.work_share)), share),
        count(recent.offered),
        el("td", `number ${toneOf(recent)}`, percent(recent.attainment)),
        recent.rejected ? reasonsOf(recent) : null,
        quotaCell(quotas),
      ];
    });
  const columns = { Tenant: "name", "Share of work": "work", Offered: "number", "In budget": "number", Rejected: "fact", Quota: "quota" };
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

function why({ reason, message, rule }, ...before) {
  return reason ? el("div", "", ...before, el("code", "", reason), " ", quiet((message ?? rule ?? "").replaceAll("`", ""))) : null;
}

// An observed request is accepted as a matter of course.
function decisionPills(decision, would) {
  const made = decision && !(would && decision === "accept") ? pill(decision, decision) : null;
  return el("div", "pills", made, would && pill(`would ${would.decision}`, `would ${would.decision}`));
}

function decisionTable(status) {
  const rows = status.decisions.map(({ would, ...each }) => [
    timeOfDay(new Date(1000 * each.arrived_at)),
    el("div", "", each.tenant ?? "no tenant", label(each.request_id)),
    each.class,
    each.prompt_tokens === null ? null : count(each.prompt_tokens),
    decisionPills(each.decision, would),
    pill(each.outcome, words(each.outcome)),
    each.ttft_ms === null ? null : duration(each.ttft_ms),
    each.reason || would?.reason ? el("div", "", why(each), would && why(would, "If enforced: ")) : null,
  ]);
  const who = { Arrived: "number arrived", "Tenant and request": "name", Class: "fact", Prompt: "number" };
  return table({ ...who, Decision: "decided", Outcome: "decided", "First token": "number", Why: "why" }, rows, "No request has ended yet.");
}
