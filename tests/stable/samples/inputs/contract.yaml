version: 1
service: shop
model_class: instruct
backends:
  own:
    model_names: [gpt-4o]
    engine:
      model: org/big
      device: cuda:1
      quantization: int4
      kv_cache: {tokens: 65536, dtype: int8, prefix_sharing: all}
      speculation: {ngram: true, draft_model: org/small}
  far:
    upstream:
      kind: vllm
      urls: ["http://127.0.0.1:8001/v1", "dns+http://vllm.test:8000/v1"]
      model: org/far
      tokenizer: org/big
      api_key: {env: FAR_KEY}
      max_concurrent_requests: 48
      kv_cache: {tokens: 131072, prefix_sharing: none}
traffic_classes:
  chat:
    max_prompt_tokens: 2000
    max_output_tokens: 500
    priority: high
    p95_ttft_ms: 900
    p95_tpot_ms: 62.5
    reduce: {output: {min_tokens: 64}, prompt: keep_tail}
    backend: own
    queue_policy: delay_or_route
    route_to: [far]
    max_kv_percent: 60
    expected: {requests_per_minute: 12.5, prompt_tokens: 700, output_tokens: 120}
  long: {max_prompt_tokens: 8000, max_output_tokens: 1000, priority: low, max_queue_ms: 24000}
identity: keys
plans:
  paid: {weight: 3, classes: [chat, long], quotas: {requests_per_minute: 60, tokens_per_day: 90000}}
tenants:
  acme:
    api_keys: [{env: ACME_KEY}, {file: acme.key}]
    plan: paid
    quotas: {requests_per_minute: 600, tokens_per_minute: 50000, max_concurrent_requests: 8}
  beta:
    api_keys: [{sha256: abababababababababababababababababababababababababababababababab}]
    weight: 0.5
    classes: [long]
    backends: [own]
    quotas: {max_prompt_tokens: 3000, max_kv_percent: 25}
state:
  dir: state
  redis: {url: {env: REDIS_URL}}
  on_outage: refuse
guards:
  reject_without_tenant_id: true
  reject_if_prompt_exceeds_class_budget: false
  reject_if_output_exceeds_class_budget: true
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required
observability:
  max_tenant_labels: 5
  emit_per_request: [queue_time, prompt_tokens]
