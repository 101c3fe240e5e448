# For Mooncake's prompts, of up to 126,195 tokens. One step of the longest takes 6 s, and all of it a minute.
service: long-context
traffic_classes:
  chat:
    priority: high
    max_prompt_tokens: 8_000
    max_output_tokens: 2_000
    p95_ttft_ms: 8_000
    p95_tpot_ms: 200
  document:
    max_prompt_tokens: 32_000
    max_output_tokens: 2_000
    p95_ttft_ms: 30_000
  book:
    max_prompt_tokens: 128_000
    max_output_tokens: 2_000
    p95_ttft_ms: 120_000
guards:
  reject_if_kv_pressure_above_percent: 92
