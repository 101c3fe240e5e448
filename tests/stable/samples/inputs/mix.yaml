version: 1
seconds: 4
sources:
  chat:
    class: chat
    model: gpt-4o
    priority: normal
    deadline_ms: 60000
    per_second: 1
    prompt_tokens: {min: 400, median: 700, p95: 1600, max: 2000}
    output_tokens: {median: 20, p95: 40}
    max_tokens: 500
    tenants: {acme: 3, beta: 1}
    shared_prefix: {tokens: 384, variants: 4}
    bursts: {every_s: 2, for_s: 1, times: 2}
    cancel: {percent: 30, within_ms: 4000}
  summaries: {per_second: 0.5, prompt_tokens: {min: 2000, max: 3000}, output_tokens: 30, tenants: beta, timeout_ms: 10000, retries: 2}
