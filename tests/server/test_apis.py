import json

import pytest
import torch
import transformers

from tests.models.test_lora import write_adapter
from tests.server.conftest import WEATHER, Local

HI = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "%s"}}</tool_call>'
BUSY = "<think>Hm 中</think>\n\nLooking.\n" + CALL % "Köln" + "\n" + CALL % "Oslo"
CITIES = [{"city": "Köln"}, {"city": "Oslo"}]
HISTORY = "<turn>system: S<end><turn>user: Hi<end><turn>assistant: (Hm)[weather Oslo]<end><turn>tool: cold<end>"
TOOLS = [{"type": "function", "function": WEATHER}]
SCHEMA = {
    "type": "object", "additionalProperties": False, "required": ["a", "b"],
    "properties": {"a": {"enum": ["é", "no"]}, "b": {"type": "integer", "minimum": 3, "maximum": 40}},
}  # fmt: skip


def chat(local, stream, messages=HI, **fields):
    if not stream:
        return local.openai.chat.completions.create(model="any", messages=messages, **fields)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state, usage = ChatCompletionStreamState(), {"include_usage": True}
    for chunk in local.openai.chat.completions.create(
        model="any", messages=messages, stream=True, stream_options=usage, **fields
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def message(local, stream, messages=HI, **fields):
    if not stream:
        return local.anthropic.messages.create(model="any", max_tokens=400, messages=messages, **fields)
    with local.anthropic.messages.stream(model="any", max_tokens=400, messages=messages, **fields) as events:
        return events.get_final_message()


def response(local, stream, given="Hi", **fields):
    if not stream:
        return local.openai.responses.create(model="any", input=given, **fields)
    with local.openai.responses.stream(model="any", input=given, **fields) as events:
        shown = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert shown == events.get_final_response().output_text
        return events.get_final_response()


both = pytest.mark.parametrize("stream", [False, True])


@both
def test_a_greedy_chat_is_that_of_transformers(local, talker, stream):
    found = chat(local, stream, max_tokens=12, logprobs=True, top_logprobs=2)
    ids = torch.tensor([local.session.text.tokenizer.encode("<turn>user: Hi<end><turn>assistant: ")])
    made = talker[1].generate(ids, max_new_tokens=12, do_sample=False)
    best = talker[1](made).logits[0, ids.shape[1] - 1 : -1].log_softmax(-1).topk(2).values
    (choice,) = found.choices
    assert choice.message.content == local.session.text.decode(
        made[0, ids.shape[1] :].tolist(), ["<think>", "</think>"]
    )
    scores = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in choice.logprobs.content])
    torch.testing.assert_close(scores, best, atol=1e-3, rtol=0)
    assert bytes(b for e in choice.logprobs.content for b in e.bytes).decode(errors="replace") == choice.message.content
    assert (choice.finish_reason, found.usage.prompt_tokens, found.usage.completion_tokens) == ("length", 22, 12)


@both
def test_chat_separates_reasoning_text_and_calls(local, stream):
    local.script = BUSY
    (choice,) = chat(local, stream, tools=TOOLS).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm 中", "Looking.")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == CITIES
    assert choice.finish_reason == "tool_calls" and len({call.id for call in choice.message.tool_calls}) == 2
    assert len(chat(local, stream, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert "<tool_call>" in chat(local, stream, tools=TOOLS, tool_choice="none").choices[0].message.content


@both
def test_messages_separate_reasoning_text_and_calls(local, stream):
    local.script = BUSY
    found = message(local, stream, tools=[{"name": "weather", "input_schema": WEATHER["parameters"]}])
    thought, text, *calls = found.content
    assert (thought.thinking, text.text, [call.input for call in calls]) == ("Hm 中", "Looking.", CITIES)
    assert found.stop_reason == "tool_use"


@both
def test_responses_separate_reasoning_text_and_calls(local, stream):
    local.script = BUSY
    found = response(local, stream, tools=[{"type": "function", **WEATHER}, {"type": "web_search"}])
    thought, _, *calls = found.output
    assert (thought.content[0].text, found.output_text, found.status) == ("Hm 中", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert found.usage.output_tokens_details.reasoning_tokens == 7


def test_a_history_renders_alike_from_every_api(local):
    local.script, arguments = "", '{"city": "Oslo"}'
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    chat(local, False, [
        {"role": "developer", "content": [{"type": "text", "text": "S"}]}, *HI,
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "cold"},
    ])  # fmt: skip
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    turns = [
        *HI, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "cold"}]},
    ]  # fmt: skip
    usage = message(local, False, turns, system="S").usage
    response(local, False, [
        *HI, {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "1", "output": "cold"},
    ], instructions="S")  # fmt: skip
    assert local.prompts[-3:] == [HISTORY + "<turn>assistant: "] * 3
    counted = local.anthropic.messages.count_tokens(model="any", messages=turns, system="S").input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, counted - 1)


def test_a_billing_line_does_not_defeat_the_cache(local):
    local.script = "ok"
    for code in ("1a2b3", "9z8y7"):
        line = f"x-anthropic-billing-header: cc_version=2; cch={code};"
        usage = message(local, False, system=[{"type": "text", "text": text} for text in (line, "Rules. " * 20)]).usage
    assert usage.input_tokens == 1 and "billing" not in local.prompts[-1]


def test_a_required_tool_is_begun_for_the_model(local):
    local.script = ' {"city": "Oslo"}}</tool_call>'
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in ("required", named):
        (call,) = chat(local, True, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')


def test_template_variables_and_a_begun_answer_reach_the_prompt(local):
    local.script = " world"
    chat(local, False, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    found = message(local, False, [*HI, {"role": "assistant", "content": "Hello"}], thinking={"type": "disabled"})
    assert local.prompts[-1] == local.prompts[-2] + "Hello" and local.prompts[-2].endswith("<think></think>")
    assert found.content[0].text == " world"


@both
def test_a_stop_string_ends_the_answer_but_not_the_reasoning(local, stream):
    local.script = "<think>中END</think>one 中 中END two"
    (choice,) = chat(local, stream, stop=["中END"]).choices
    assert (choice.message.content, choice.finish_reason) == ("one 中 ", "stop")
    found = message(local, stream, stop_sequences=["x", "中END"])
    assert (found.content[1].text, found.stop_reason, found.stop_sequence) == ("one 中 ", "stop_sequence", "中END")


def test_choices_differ_and_a_seed_repeats_them(local):
    first, second = (chat(local, stream, n=3, seed=-5, temperature=1.5, max_tokens=9) for stream in (False, True))
    texts = [choice.message.content for choice in first.choices]
    assert texts == [choice.message.content for choice in second.choices] and len(set(texts)) == 3
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1


def test_a_huge_max_tokens_is_clamped_to_the_context(local):
    found = chat(local, False, [{"role": "user", "content": "a" * 480}], max_tokens=10**30, logit_bias={"256": -100})
    assert (found.choices[0].finish_reason, found.usage.total_tokens) == ("length", 513)
    assert response(local, False, max_output_tokens=2).incomplete_details.reason == "max_output_tokens"


def test_a_random_model_keeps_to_a_schema(local):
    form, quiet = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}, {"258": -100}
    texts = [
        c.message.content
        for c in chat(local, True, response_format=form, n=6, temperature=2, seed=0, logit_bias=quiet).choices
    ]
    texts.append(
        response(
            local,
            False,
            text={"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}},
            reasoning={"effort": "none"},
        ).output_text
    )
    (after,) = chat(local, False, response_format=form, logit_bias={"258": 30, "259": 20}, frequency_penalty=2).choices
    blank = dict.fromkeys(map(str, local.session.text.encode(" \n")), 50)
    texts.append(chat(local, False, response_format=form, logit_bias=blank).choices[0].message.content)
    assert "<think>" in after.message.reasoning_content
    for found in map(json.loads, [*texts, after.message.content]):
        assert found["a"] in ("é", "no") and 3 <= found["b"] <= 40


@both
def test_echo_scores_the_prompt_as_transformers_does(local, talker, stream):
    prompts = [list(range(5, 80)), [7, 7, 9]]
    found = local.openai.completions.create(
        model="any", prompt=prompts, max_tokens=1, echo=True, logprobs=1, stream=stream
    )
    choices = [choice for chunk in (found if stream else [found]) for choice in chunk.choices]
    for index, ids in enumerate(prompts):
        scores = [score for choice in choices if choice.index == index for score in choice.logprobs.token_logprobs]
        expected = talker[1](torch.tensor([ids])).logits[0].log_softmax(-1)
        assert scores[0] is None
        assert scores[1:] == pytest.approx(
            expected[range(len(ids)), [*ids[1:], expected[-1].argmax()]].tolist(), abs=1e-3
        )


def test_a_completion_continues_and_scores_its_stop_token(local):
    local.script = " <think>é"
    (choice,) = local.openai.completions.create(model="any", prompt="a", echo=True, logprobs=0).choices
    assert (choice.text, choice.finish_reason) == ("a é", "stop")
    assert choice.logprobs.tokens == ["a", " ", "<think>", "bytes:\\xc3", "bytes:\\xa9", "<end>"]


def test_models_health_and_metrics(local):
    assert [m.id for m in local.openai.models.list()] == [m.id for m in local.anthropic.models.list()] == ["tiny"]
    assert local.send("/health")[0] == 200

    def counted():
        return {
            line.split()[0]: float(line.split()[1]) for line in local.send("/metrics")[1].splitlines() if line[0] != "#"
        }

    local.script, before = "four", counted()
    chat(local, False)
    names = "generated_tokens_total", "time_to_first_token_seconds_count", "expert_hits_total"
    assert [counted()[f"hybrid_moe_{name}"] - before[f"hybrid_moe_{name}"] for name in names[:2]] == [4, 1]
    assert counted()[f"hybrid_moe_{names[2]}"] >= before[f"hybrid_moe_{names[2]}"] + 4 * 2 * 3


def test_the_models_name_picks_an_adapter(talker, tmp_path):
    merged, ids = write_adapter(tmp_path / "a", talker[1], 4, "proj"), list(range(9))
    server = Local(talker[0], lora={"tuned": tmp_path / "a"}, device="cpu", moe_backend="torch")
    try:
        assert [model.id for model in server.openai.models.list()] == ["tiny", "tuned"]
        for name, model in (("tuned", merged), ("tiny", talker[1])):
            reply = server.openai.completions.create(model=name, prompt=ids, max_tokens=1, logprobs=0)
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max().item()
            assert reply.model == name and reply.choices[0].logprobs.token_logprobs[0] == pytest.approx(best, abs=1e-3)
    finally:
        server.close()


def test_gpt_oss_reasons_and_calls_in_channels_and_keeps_to_a_schema(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|channel|>", "<|message|>"], special_tokens=True)
    tokenizer.chat_template = "{{ tools }}{% for m in messages %}<|channel|>x<|message|>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    server, asked = Local(folder, device="cpu"), {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    try:
        server.script = (
            '<|channel|>analysis<|message|>Hm<|end|><|channel|>commentary to=functions.weather<|message|>{"a":1}'
        )
        message = (
            server.openai.chat.completions.create(**asked, tools=[{"type": "function", "function": WEATHER}])
            .choices[0]
            .message
        )
        assert message.reasoning_content == "Hm" and json.loads(message.tool_calls[0].function.arguments) == {"a": 1}
        opening, real = iter(tokenizer.encode("<|channel|>final<|message|>")), server._request

        def begun(*given):
            sample = (request := real(*given)).sample
            request.sample = lambda logits: next(opening, None) or sample(logits)
            return request

        server.script, server._request = None, begun
        wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}
        reply = server.openai.chat.completions.create(**asked, response_format=wanted)
        assert json.loads(reply.choices[0].message.content) in ("yes", "no")
    finally:
        server.close()
