# One class for the turns of agents, whose prompts grow to most of the context window.
service: agents
traffic_classes:
  agent:
    max_prompt_tokens: 32_000
    max_output_tokens: 500
    p95_ttft_ms: 3_000
    p95_tpot_ms: 100
guards:
  reject_if_kv_pressure_above_percent: 92
