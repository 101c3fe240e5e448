# About 2,400 requests, of which 100 are summaries. Each class brings a similar share of the work.
seconds: 1000
sources:
  chat:
    class: chat
    per_second: 2
    prompt_tokens: {median: 700, p95: 1_600, max: 2_000}
    output_tokens: {median: 120, p95: 400, max: 500}
    max_tokens: 500
  extract:
    class: extract
    per_second: 0.3
    prompt_tokens: {min: 2_000, max: 8_000}
    output_tokens: {min: 20, max: 200}
    max_tokens: 400
  summary:
    class: summary
    per_second: 0.1
    prompt_tokens: {min: 12_000, max: 20_000}
    output_tokens: {min: 200, max: 600}
    max_tokens: 1_500
