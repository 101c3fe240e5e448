# Ten minutes of made-up traffic for contracts/gpu.yaml. Play it with `kvgate simulate`, `diff` or `bench`.
version: 1
seconds: 600

sources:
  chat:
    class: chat_short
    per_second: 2
    prompt_tokens: {min: 400, median: 700, p95: 1600, max: 2000}
    output_tokens: {median: 120, p95: 400, max: 500}
    max_tokens: 500
    tenants: {acme: 3, globex: 1}
    shared_prefix: {tokens: 384, variants: 4}  # system prompts
    bursts: {every_s: 120, for_s: 10, times: 3}
    cancel: {percent: 5, within_ms: 4000}
  extraction:
    class: structured_extraction
    per_second: 0.2
    prompt_tokens: {min: 2000, max: 8000}
    output_tokens: {min: 20, max: 200}
    tenants: initech
    timeout_ms: 10000
    retries: 2
