# What `kvgate serve` runs when given no contract: SmolLM2-135M-Instruct, with budgets for a two-core laptop.
# Any OpenAI client can call it, with any model name and no extra header.
version: 1
service: kvgate

# A request that names no class gets the first one that its prompt fits.
traffic_classes:
  chat:
    max_prompt_tokens: 512
    max_output_tokens: 512
    priority: high
    p95_ttft_ms: 3000
    p95_tpot_ms: 200
  long:
    max_prompt_tokens: 4096
    max_output_tokens: 1024
    p95_ttft_ms: 30000
    p95_tpot_ms: 400

guards:
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required
