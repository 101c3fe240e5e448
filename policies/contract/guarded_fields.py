"""The request fields that no upstream is sent as a caller wrote them, whatever `forward_fields` says."""

from collections.abc import Mapping

_BY_EFFECT = {
    "set the request's priority": "priority service_tier",
    "choose which cached prompts it may read": (
        "cache_salt cache_prompt prompt_cache_key extra_key n_cache_reuse session_id session_params cached_content"
    ),
    "choose its slot or worker": (
        "id_slot slot_id routed_dp_rank data_parallel_rank disagg_prefill_dp_rank request_id rid"
    ),
    "change how much is generated": (
        "max_tokens max_completion_tokens max_new_tokens max_output_tokens n_predict num_predict n n_cmpl best_of "
        "use_beam_search n_keep n_discard sampling_params"
    ),
    "send a prompt that was not counted": (
        "messages prompt input_ids prompt_token_ids prompt_embeds input_embeds documents tools functions "
        "generation_prompt system_prompt"
    ),
    "choose the model or an adapter": "model models lora lora_path lora_request",
    "replace the chat template": "chat_template chat_format chat_parser",
    "move KV between servers": "kv_transfer_params ec_transfer_params bootstrap_host bootstrap_port bootstrap_room",
    "run code on the server, or set its internals": "custom_logit_processor logits_processors custom_params vllm_xargs",
    "change the stream that kvgate times and counts": (
        "stream stream_options stream_interval stream_reasoning response_fields verbose"
    ),
}

# What each would let a caller do.
GUARDED_FIELDS: Mapping[str, str] = {name: effect for effect, names in _BY_EFFECT.items() for name in names.split()}
