from support.server import serving, user

PASSAGE = "Several tokens come in one step, and a stop string may lie among them."


def test_a_stop_string_among_guessed_tokens_ends_the_reply_and_its_usage_there(tmp_path):
    with serving(tmp_path, prepare=lambda gate: gate.set("speculate")) as server:
        for stop in ("stop", "top", "op "):  # so that one falls inside a step's tokens
            request = {"model": "any", "messages": user(f"[[{PASSAGE}]]"), "max_tokens": 80, "stop": stop}
            reply = server.openai.chat.completions.create(**request)
            assert reply.choices[0].message.content == PASSAGE.partition(stop)[0]
            assert reply.usage.completion_tokens == PASSAGE.index(stop) + len(stop)
            assert server.record(reply._request_id)["generated_tokens"] == reply.usage.completion_tokens
        accepted, guessed = (server.metric(f"kvgate_speculation_{name}_total") for name in ("accepted", "guessed"))
        assert 50 < accepted <= guessed
