# Three kinds of traffic on one 7B model, for a data-centre GPU. These budgets have not been measured on one.
version: 1
service: generation-api
model_class: instruct-llm

backends:
  main:
    engine:
      model: Qwen/Qwen2.5-7B-Instruct  # its 32,768-token window holds the largest class
      device: cuda

# Smallest first, because a request that names no class gets the first one that its prompt fits.
traffic_classes:
  chat_short:  # someone is watching the reply appear
    max_prompt_tokens: 2000
    max_output_tokens: 500
    priority: high
    p95_ttft_ms: 900
    p95_tpot_ms: 80
  structured_extraction:  # a document in, a few fields out
    max_prompt_tokens: 12000
    max_output_tokens: 400
    p95_ttft_ms: 2500
  long_summary:  # runs on spare capacity when it cannot start in time
    max_prompt_tokens: 24000
    max_output_tokens: 1500
    p95_ttft_ms: 5000
    queue_policy: delay_or_route
    route_to: [batch]

guards:
  reject_without_tenant_id: true  # callers send X-Tenant-Id
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required
