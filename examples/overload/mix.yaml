# Two minutes of made-up traffic for contract.yaml.
version: 1
seconds: 120

sources:
  chat:
    class: chat
    per_second: 0.5
    prompt_tokens: {min: 80, max: 160}
    output_tokens: {min: 16, max: 48}
    tenants: {acme: 3, globex: 1, trial: 1}
    shared_prefix: {tokens: 64}
    cancel: {percent: 5, within_ms: 2000}
  extraction:
    class: extraction
    per_second: 0.15
    prompt_tokens: {min: 400, max: 900}
    output_tokens: {min: 8, max: 24}
    tenants: {acme: 1, globex: 1}
  summary:
    class: summary
    per_second: 0.08
    prompt_tokens: {min: 1200, max: 2400}
    output_tokens: {min: 32, max: 64}
    tenants: globex
