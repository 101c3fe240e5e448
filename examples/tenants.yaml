# Two tenants with their own keys and quotas, and two models. Run it with:
#   ACME_KEY=first-secret TRIAL_KEY=second-secret kvgate serve examples/tenants.yaml
version: 1
service: assistant-api

backends:
  main:
    model_names: [gpt-4o-mini]  # so that existing clients need no change but their base URL
    engine: {model: HuggingFaceTB/SmolLM2-360M-Instruct, kv_cache: {tokens: 16384}}
  small:
    engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct, kv_cache: {tokens: 8192}}

traffic_classes:
  chat:
    max_prompt_tokens: 512
    max_output_tokens: 256
    priority: high
    p95_ttft_ms: 5000
    p95_tpot_ms: 400
    queue_policy: delay_or_route
    route_to: [small]  # a smaller model's answer is better than none
    reduce:
      prompt: drop_oldest_turns  # for callers who name this class; others' long prompts go to `summary`
      output: {min_tokens: 64}
  summary:
    max_prompt_tokens: 4096
    max_output_tokens: 512
    p95_ttft_ms: 60000
    max_kv_percent: 60  # leaves room in the pool for chats
    queue_policy: delay_or_route
    route_to: [batch]  # past its budget it runs on spare capacity, with no promise

plans:
  trial:
    classes: [chat]
    backends: [small]
    quotas: {requests_per_minute: 20, tokens_per_day: 100000, max_concurrent_requests: 2}

# A key names its tenant. The file says where each key is kept, and never holds one.
tenants:
  acme:
    api_keys: [{env: ACME_KEY}]
    weight: 3  # three tokens for each of another tenant's, when both are waiting
    quotas: {tokens_per_minute: 50000}
  newcomer:
    api_keys: [{env: TRIAL_KEY}]
    plan: trial

guards:
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required
