# A kvgate contract. Check it with `kvgate validate`, and run it with `kvgate serve`.
# `kvgate schema` describes every key.
version: 1
service: my-service

backends:
  main:
    engine:
      model: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hugging Face id, or a folder such as ./model

# A request picks a class with the X-Traffic-Class header, or gets the first one that its prompt fits.
# These budgets suit the model above on two CPU cores.
traffic_classes:
  chat:
    max_prompt_tokens: 512
    max_output_tokens: 512
    priority: high
    p95_ttft_ms: 3000  # from arrival to the first token, queueing included
    p95_tpot_ms: 200  # between tokens, on average over a reply
  long:
    max_prompt_tokens: 4096
    max_output_tokens: 1024
    p95_ttft_ms: 30000
    reduce:
      output: {min_tokens: 128}  # under load, a shorter reply rather than none

guards:
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required

# With no tenants, anyone who can reach the port may call. To require API keys, uncomment:
# tenants:
#   acme:
#     api_keys: [{env: ACME_KEY}]
#     quotas: {requests_per_minute: 600, tokens_per_day: 2000000}
