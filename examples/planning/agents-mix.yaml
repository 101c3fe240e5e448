# Five minutes of made-up agents, which call a tool between turns.
version: 1
seconds: 300

sources:
  agent:
    per_second: 0.5  # sessions, not requests
    prompt_tokens: 1500
    output_tokens: {min: 40, max: 250}
    sessions:
      turns: {min: 5, max: 15}
      added_tokens: {median: 200, p95: 900}
      pause_ms: {median: 3000, p95: 15000}
