// The verdict: everything that is wrong, gravest first. A finding is a tone, a headline, a detail and perhaps a quote.

const FAULTS = {
  admission: "in admission: a limit on waiting or on size turns requests away, or cuts them",
  prefill: "in prefill: prompts take too long to read, so requests are late or turned away",
  decode: "in decode: replies come too slowly, or leave no room for more",
  kv: "for want of KV blocks: requests are refused, cut or held too long because the pool is full",
  backend: "because a backend is down or failing",
};
const SESSIONS_FULL = "in admission: new sessions are turned away, so that those under way can finish";
const STATES = {
  loading: ["warn", "Loading", "Requests are refused until it has loaded its models, and any keys for tokens."],
  draining: ["warn", "Shutting down", "Running requests finish, and new ones are refused."],
  failed: ["bad", "The gateway has failed", "It refuses requests and should be replaced. Its log has the cause."],
};
const OUTAGES = { down: "is down", restarting: "is restarting", failed: "has failed" };
const TOLERATED_REJECTIONS = 0.05; // a share, since some caller is always getting something wrong
const SHOWN_REASONS = 3;

// A tenant's summary has no sessions.
const isBreaking = (summary) => summary.sessions?.error_budget_left < 0;
const isShort = (summary) => summary.offered > 0 && summary.error_budget_left < 0;
const isMissed = (summary) => isShort(summary) || isBreaking(summary);
const toneOf = (summary) => (isMissed(summary) ? "bad" : summary.offered ? "good" : "idle");
const askedOf = (summary) => summary.offered + summary.rejected;
const isRejected = (summary) => summary.rejected > TOLERATED_REJECTIONS * askedOf(summary);
const isMostlyRejected = (summary) => summary.rejected > summary.offered;

function reasonsOf({ rejected_for }) {
  const reasons = Object.entries(rejected_for).sort(([, a], [, b]) => b - a);
  const rest = sum(reasons.splice(SHOWN_REASONS).map(([, times]) => times));
  return [...reasons, ...(rest ? [["other reasons", rest]] : [])].map(([reason, times]) => `${count(times)} for ${reason}`).join(", ");
}

// Over the classes that miss their promise: how many misses each stage had, and the stage with most.
function blame(status) {
  const missed = Object.entries(status.classes).filter(([, { recent }]) => isMissed(recent));
  const inStage = (stage) => sum(missed.map(([, { recent }]) => recent.missed_in[stage]));
  const misses = Object.fromEntries(Object.keys(FAULTS).map((stage) => [stage, inStage(stage)]));
  const worst = Object.keys(misses).reduce((a, b) => (misses[b] > misses[a] ? b : a));
  return { missed, misses, worst: misses[worst] ? worst : null };
}

function faultOf({ missed, misses, worst }) {
  const all = sum(Object.values(misses));
  const refused = sum(missed.map(([, { recent }]) => recent.sessions.refused));
  const breaks = missed
    .filter(([, { recent }]) => isBreaking(recent))
    .map(([name, { recent: { sessions } }]) => `In ${name}, ${count(sessions.broken)} of ${count(sessions.begun)} sessions broke midway.`);
  const [most, where] = 2 * refused > all ? [refused, SESSIONS_FULL] : [misses[worst], FAULTS[worst]];
  return [...breaks, ...(all ? [`${count(most)} of ${count(all)} misses happened ${where}.`] : [])].join(" ");
}

// A miss alone is no overload: a backend that is down, or too slow for a budget, fails any tenant.
function isOverloaded(status) {
  const { missed, worst } = blame(status);
  const isShedding = missed.some(([, { recent, would }]) => recent.refused + recent.batch_lane + would.delay + would.route + would.refuse);
  const hasQueue = Object.values(status.backends).some(({ queues }) => queues.admission);
  return worst !== null && worst !== "backend" && (isShedding || hasQueue);
}

function* outages(status) {
  for (const [name, { state, last_failure, replicas = [] }] of Object.entries(status.backends)) {
    const lost = replicas.filter((replica) => Object.hasOwn(OUTAGES, replica.state));
    if (Object.hasOwn(OUTAGES, state)) {
      yield ["bad", `Backend ${name} ${OUTAGES[state]}`, "Its requests are routed or refused until it is back.", last_failure];
    } else if (lost.length) {
      const which = lost.length > 1 ? `${lost.length} replicas of ${name} are down` : `A replica of ${name} ${OUTAGES[lost[0].state]}`;
      const causes = lost.map((replica) => `replica ${replica.name}: ${replica.last_failure ?? replica.state}`);
      yield ["warn", which, `The backend has ${replicas.length - lost.length} of its ${replicas.length} replicas left.`, causes.join("\n")];
    }
  }
  if (status.store && !status.store.up) {
    const detail = "Until it is back, gateways share neither quotas nor load, and state.on_outage decides on tenants with quotas.";
    yield ["bad", "Redis is down", detail, status.store.last_failure];
  }
  if (status.issuer?.last_failure) {
    const detail = status.issuer.keys ? "The last keys stay in use, so a new or withdrawn one goes unnoticed." : "No token can be verified.";
    yield [status.issuer.keys ? "warn" : "bad", "The issuer's keys cannot be fetched", detail, status.issuer.last_failure];
  }
}

function* misses(status) {
  const blamed = blame(status);
  if (!blamed.missed.length) return;
  yield ["bad", `The promise is missed for ${blamed.missed.map(([name]) => name).join(", ")}`, faultOf(blamed)];
  if (status.dominant_tenant !== null && isOverloaded(status)) {
    const { work_share, fair_share } = status.tenants[status.dominant_tenant].recent;
    const detail = `It asked for ${roughly(work_share)} of the work, and its fair share is ${roughly(fair_share)}.`;
    yield ["bad", `Tenant ${status.dominant_tenant} causes the overload`, detail];
  }
}

function* rejections(status) {
  const told = (summary) => `${count(summary.rejected)} of ${count(askedOf(summary))} requests were rejected: ${reasonsOf(summary)}.`;
  const classes = Object.entries(status.classes).map(([name, { recent }]) => [name, recent]);
  for (const [name, recent] of classes.filter(([, recent]) => isRejected(recent))) {
    const [tone, which] = isMostlyRejected(recent) ? ["bad", "Class"] : ["warn", "Part of class"];
    yield [tone, `${which} ${name} is being rejected`, told(recent)];
  }
  const inClasses = sum(classes.map(([, recent]) => askedOf(recent)));
  const unclassified = { ...status.unclassified.recent, offered: inClasses };
  const areMost = unclassified.rejected + sum(classes.map(([, recent]) => recent.rejected - recent.offered)) > 0;
  if (isRejected(unclassified)) {
    const detail = `Before they had a class, ${told(unclassified)}`;
    yield areMost ? ["bad", "Most requests are rejected", detail] : ["warn", "Some requests are rejected", detail];
  }
}

function* rejectedEdit({ contract: { last_reload } }) {
  if (last_reload?.outcome !== "rejected") return;
  const detail = `It was read at ${timeOfDay(new Date(1000 * last_reload.at))}. The old contract is still in force.`;
  yield ["warn", "The last edit of the contract was rejected", detail, last_reload.message];
}

function findingsOf(status) {
  const found = [outages, misses, rejections, rejectedEdit].flatMap((find) => [...find(status)]);
  found.sort(([a], [b]) => (b === "bad") - (a === "bad"));
  if (Object.hasOwn(STATES, status.state)) return [STATES[status.state], ...found];
  if (found.length) return found;
  const summaries = Object.values(status.classes).map(({ recent }) => recent);
  const [offered, kept] = ["offered", "within_budget"].map((key) => sum(summaries.map((summary) => summary[key])));
  if (!offered) return [["idle", "No recent traffic", "No request has tested the promise lately."]];
  return [["good", "The promise holds", `${count(kept)} of ${count(offered)} requests were served whole and within budget.`]];
}
