# About 600 requests. A reply takes minutes, so a shorter run would end before the backend had filled.
seconds: 1200
sources:
  think:
    per_second: 0.5
    prompt_tokens: {median: 300, p95: 700, max: 760}
    output_tokens: {min: 500, median: 2_500, p95: 12_000, max: 16_000}
    max_tokens: 32_000
