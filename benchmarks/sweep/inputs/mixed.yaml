# Interactive chats beside two slower classes with longer prompts. The Azure traces are classed by these sizes too.
service: mixed
traffic_classes:
  chat:
    priority: high
    max_prompt_tokens: 2_000
    max_output_tokens: 1_000
    p95_ttft_ms: 900
    p95_tpot_ms: 80
  extract:
    max_prompt_tokens: 12_000
    max_output_tokens: 2_000
    p95_ttft_ms: 2_500
  summary:
    max_prompt_tokens: 24_000
    max_output_tokens: 2_000
    p95_ttft_ms: 8_000
guards:
  reject_if_kv_pressure_above_percent: 92
