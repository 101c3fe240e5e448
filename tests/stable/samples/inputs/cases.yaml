version: 1
cases:
  - name: a chat starts at once
    request: {tenant_id: acme, task_type: chat, model: gpt-4o, priority: normal, deadline_ms: 60000, prompt_tokens: 800, max_tokens: 200}
    expect: {decision: accept, traffic_class: chat, backend: own, prompt_tokens: 800, max_tokens: 200}
  - name: the day's tokens run out
    request: {tenant_id: acme, task_type: long, prompt_tokens: 5000}
    load: {tokens_today: 89000}
    expect: {decision: refuse, reason: quota_exceeded, rule: plans.paid.quotas.tokens_per_day}
