# Agents that call a tool between turns. A session lasts about ten minutes.
seconds: 2400
sources:
  agent:
    per_second: 0.05
    prompt_tokens: 2_000
    output_tokens: {min: 50, max: 300}
    max_tokens: 500
    sessions:
      turns: {min: 20, max: 40}
      added_tokens: {min: 100, max: 700}
      pause_ms: {min: 1_000, median: 5_500, p95: 25_000, max: 30_000}
