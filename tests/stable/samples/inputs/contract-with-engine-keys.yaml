service: shop
backends:
  own:
    engine:
      model: org/big
      device: cuda
      replicas: 2
      tensor_parallel: 2
      pipeline_parallel: 3
      adapters: {tuned: adapters/tuned}
      max_adapter_rank: 32
      max_resident_adapters: 4
      kv_cache: {host_tokens: 32768, shared: {url: {file: redis.url}, lifetime_minutes: 5}}
  mixture:
    engine: {model: org/mixture, device: cuda, expert_parallel: 2}
  far:
    upstream: {kind: vllm, urls: ["http://127.0.0.1:8001/v1"], model: org/far, adapters: [theirs]}
traffic_classes:
  forms: {max_prompt_tokens: 2000, max_output_tokens: 500, require_structured_output: true}
plans:
  paid: {adapters: [tuned, theirs]}
tenants:
  acme: {plan: paid}
  "*": {adapters: []}
