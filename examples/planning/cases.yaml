# What contract.yaml must decide. The comment at its top has the command.
version: 1
cases:
  - name: a chat starts at once on an idle backend
    request: &chat {tenant_id: acme, task_type: chat, prompt_tokens: 800, max_tokens: 200}
    expect: {decision: accept, backend: main}

  - name: a long prompt with no class is a summary
    request: &summary {tenant_id: acme, prompt_tokens: 18000, max_tokens: 700}
    expect: {decision: accept, traffic_class: summary}

  # Limits
  - name: a caller must say who it is
    request: {prompt_tokens: 10}
    expect: {decision: refuse, reason: missing_tenant}

  - name: a chat cannot carry a document
    request: {<<: *chat, prompt_tokens: 2001}
    expect: {decision: refuse, reason: prompt_exceeds_class_budget}

  - name: no class takes a book
    request: {<<: *summary, prompt_tokens: 90000}
    expect: {decision: refuse, rule: traffic_classes.summary.max_prompt_tokens}

  - name: a long chat reply is capped
    request: {<<: *chat, max_tokens: 4096}
    expect: {decision: reduce, max_tokens: 500}

  - name: a long summary is capped
    request: {<<: *summary, max_tokens: 4096}
    expect: {decision: reduce, max_tokens: 1500}

  # Tenants
  - name: an unlisted tenant cannot summarize
    request: {tenant_id: newcomer, task_type: summary, prompt_tokens: 5000}
    expect: {decision: refuse, reason: class_not_allowed}

  - name: an unlisted tenant gets twenty requests a minute
    request: &small {tenant_id: newcomer, prompt_tokens: 50, max_tokens: 20}
    load:
      earlier: [{count: 20, over_seconds: 2, request: *small}]
    expect: {decision: refuse, rule: tenants.*.quotas.requests_per_minute}

  - name: and so many tokens a day
    request: *small
    load: {tokens_today: 99990}
    expect: {decision: refuse, rule: tenants.*.quotas.tokens_per_day}

  # Load
  - name: a chat overtakes summaries
    request: *chat
    load:
      earlier: [{count: 5, request: *summary}]
    expect: {decision: accept}

  - name: a chat behind a burst of chats is refused early
    request: *chat
    load:
      earlier: [{count: 30, request: *chat}]
    expect: {decision: refuse, reason: budget_unreachable}

  - name: a summary that would be late runs on spare capacity
    request: *summary
    load:
      backends: {main: {prefill_tokens: 80000, decoding: 5}}
    expect: {decision: route, backend: batch}

  - name: a full pool trips the guard
    request: *chat
    load:
      backends: {main: {kv_percent: 95, decoding: 60}}
    expect: {decision: refuse, reason: kv_pressure}
