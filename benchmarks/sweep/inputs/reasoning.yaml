# One class whose replies are long, and whose max_tokens says little about their length.
service: reasoning
traffic_classes:
  think:
    max_prompt_tokens: 4_000
    max_output_tokens: 32_000
    p95_ttft_ms: 5_000
    p95_tpot_ms: 80
guards:
  reject_if_kv_pressure_above_percent: 92
