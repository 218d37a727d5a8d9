"""Tools, JSON and thoughts, through the clients that agents use. Each talks to a server of this test alone."""

import asyncio
import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from . import tiny
from .serving import TOOL_TEMPLATE, script, served, tool_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "A city's weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = [{"role": "user", "content": "Is it cold?"}]
FINAL = "It is 3 degrees."

pytestmark = pytest.mark.allow_hosts(["127.0.0.1"])


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def weather(city: Literal["Oslo", "Rome"]) -> str:
    """A city's weather."""
    return f"3 degrees in {city}"


class Place(BaseModel):
    city: Literal["Oslo", "Rome"]
    is_cold: bool


@pytest.fixture(scope="module", autouse=True)
def _no_other_host():
    with pytest.MonkeyPatch.context() as patch:
        for table in (
            "MODEL_COST_MAP",
            "ANTHROPIC_BETA_HEADERS",
            "AUTOROUTER_PRESETS",
            "BLOG_POSTS",
            "POLICY_TEMPLATES",
        ):
            patch.setenv(f"LITELLM_LOCAL_{table}", "true")
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "true")
        patch.setenv("LITELLM_MODE", "PRODUCTION")  # or it would load a .env file
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="module")
def pic():
    return tool_model()


@pytest.fixture(scope="module")
def server(pic):
    with served(pic, api_keys=["key"]) as running:
        yield running


@pytest.fixture
def agent(pic, monkeypatch):
    """It calls the tool for two cities, and answers once it has both results."""
    both = f"Let me look.\n{call('Oslo')}\n{call('Rome')}"
    script(monkeypatch, pic, lambda prompt: FINAL if "in Oslo" in prompt and "in Rome" in prompt else both)


def create(server, messages=ASKED, stream=False, **options):
    options = {"model": "any", "messages": messages, "max_tokens": 200, **options}
    if not stream:
        return server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_openai(server, agent, stream):
    first = create(server, stream=stream, tools=TOOLS)
    message = first.choices[0].message
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", "Let me look.")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
        for call in message.tool_calls
    ]
    second = create(server, [*ASKED, message.model_dump(), *results], stream, tools=TOOLS)
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", FINAL)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert len(create(server, stream=stream, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert not create(server, stream=stream, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_responses(server, agent, stream):
    def respond(**options):
        options |= {"model": "any", "tools": [{"type": "function", **FUNCTION}]}
        if not stream:
            return server.client.responses.create(**options)
        with server.client.responses.stream(**options) as events:
            return events.get_final_response()

    first = respond(input="Is it cold?", instructions="Be brief.")
    assert [item.type for item in first.output] == ["message", "function_call", "function_call"]
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": weather(**json.loads(item.arguments))}
        for item in first.output[1:]
    ]
    second = respond(input=results, instructions="Be brief.", previous_response_id=first.id, store=False)
    assert (second.status, second.output_text) == ("completed", FINAL)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    stored = server.http.get(f"/v1/responses/{first.id}", headers={"x-api-key": "key"}).json()
    assert openai.types.responses.Response.model_validate(stored).output_text == "Let me look."
    server.client.responses.delete(first.id)
    for gone in (first, second):
        with pytest.raises(openai.NotFoundError):
            respond(input="And?", previous_response_id=gone.id)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_anthropic(server, agent, stream):
    client = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
    options = {"model": "any", "system": "Be brief.", "tools": [{"name": "weather", "input_schema": CITY}]}

    def send(messages, **more):
        if not stream:
            return client.messages.create(messages=messages, max_tokens=200, **options, **more)
        with client.messages.stream(messages=messages, max_tokens=200, **options, **more) as events:
            return events.get_final_message()

    first = send(ASKED)
    assert (first.stop_reason, [block.type for block in first.content]) == ("tool_use", ["text", *["tool_use"] * 2])
    counted = client.messages.count_tokens(messages=ASKED, **options).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    results = [{"type": "tool_result", "tool_use_id": b.id, "content": weather(**b.input)} for b in first.content[1:]]
    turns = [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert (send(turns).stop_reason, send(turns).content[0].text) == ("end_turn", FINAL)
    stopped = send(turns, stop_sequences=[" deg"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", " deg", "It is 3")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        send([{"role": "user", "content": tiny.text(3000)}], extra_body={"ratio": 1})
    assert refused.value.body["type"] == "error"


def test_a_tool_loop_with_the_agents_sdk(server, agent):
    import agents

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
        config, outputs = agents.RunConfig(tracing_disabled=True), []
        for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
            helper = agents.Agent("helper", model=kind("any", client), tools=[agents.function_tool(weather)])
            streamed = agents.Runner.run_streamed(helper, "Is it cold?", run_config=config)
            async for _ in streamed.stream_events():
                pass
            whole = await agents.Runner.run(helper, "Is it cold?", run_config=config)
            outputs += [streamed.final_output, whole.final_output]
        return outputs

    assert asyncio.run(run()) == [FINAL] * 4


def test_a_tool_loop_with_litellm(server, agent):
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    options = {"model": "openai/any", "api_base": f"{server.url}/v1", "api_key": "key", "tools": TOOLS}
    message = litellm.completion(messages=ASKED, **options).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
        for call in message.tool_calls
    ]
    chunks = litellm.completion(messages=[*ASKED, message, *results], stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == FINAL
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "system", "content": tiny.text(3000)}, *ASKED], **options)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_a_tool_loop_with_langchain(server, agent, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="any", base_url=f"{server.url}/v1", api_key="key", use_responses_api=use_responses_api)
    bound = chat.bind_tools([tool(weather)])
    message = bound.invoke(ASKED)
    turns = [*ASKED, message, *map(tool(weather).invoke, message.tool_calls)]
    assert "".join(chunk.text for chunk in bound.stream(turns)) == FINAL
    assert isinstance(chat.with_structured_output(Place).invoke("Where?"), Place)
    with pytest.raises(ContextOverflowError):
        chat.invoke([("system", tiny.text(3000)), *ASKED])


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, tiny.TEMPLATE])
def test_a_random_decoder_gives_valid_calls_and_json_when_it_must(template):
    nested = {"$defs": {"city": CITY}, "properties": {"to": {"$ref": "#/$defs/city"}}, "required": ["to"]}
    nested["$defs"]["city"] = CITY | {"additionalProperties": False}
    tools = [*TOOLS, {"type": "function", "function": {"name": 'go "to"', "parameters": nested}}]
    with served(tool_model(template)) as server:
        for seed in range(4):
            for choice in create(server, tools=tools, tool_choice="required", seed=seed, n=2).choices:
                arguments = json.loads(choice.message.tool_calls[0].function.arguments)
                assert choice.finish_reason == "tool_calls" and arguments.get("to", arguments)["city"] in (
                    "Oslo",
                    "Rome",
                )
        named = create(server, tools=tools, tool_choice={"type": "function", "function": {"name": 'go "to"'}})
        assert [call.function.name for call in named.choices[0].message.tool_calls] == ['go "to"']
        cut = create(server, tools=TOOLS, tool_choice="required", max_tokens=40).choices[0]
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None) and "weather" in cut.message.content
        parsed = server.client.chat.completions.parse(model="any", messages=ASKED, response_format=Place)
        assert isinstance(parsed.choices[0].message.parsed, Place)
        assert isinstance(server.client.responses.parse(model="", input="?", text_format=Place).output_parsed, Place)
        closing = {server.state.tenants[0].engine.model.layout.ids("}")[0]: 100}
        free = create(server, response_format={"type": "json_object"}, logit_bias=closing)
        assert json.loads(free.choices[0].message.content) == {}
        if template == tiny.TEMPLATE:
            with_tools, without = (create(server, temperature=0, max_tokens=9, tools=given) for given in (tools, []))
            assert with_tools.choices == without.choices


@pytest.mark.parametrize(
    "text", ["<tool_call>\nnot JSON\n</tool_call> Sorry.", call("Oslo").replace("weather", "other")]
)
def test_what_only_looks_like_a_call_is_text(server, pic, monkeypatch, text):
    script(monkeypatch, pic, lambda prompt: text)
    message = create(server, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == (text, None)


@pytest.mark.parametrize("text", ['{"name": "weather", "parameters": {"city": "Oslo"}}', call("Oslo")])
def test_calls_are_found_for_a_model_with_no_response_template(monkeypatch, text):
    pic = tool_model(architecture="llama")
    script(monkeypatch, pic, lambda prompt: text)
    with served(pic) as server:
        (made,) = create(server, stream=True, tools=TOOLS).choices[0].message.tool_calls
        assert made.function.arguments == '{"city": "Oslo"}'


@pytest.mark.parametrize("architecture", ["qwen2", "llama"])
def test_thoughts_are_kept_apart_and_out_of_the_history(monkeypatch, architecture):
    pic = tool_model(TOOL_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"), architecture)
    prompts = []
    script(monkeypatch, pic, lambda prompt: prompts.append(prompt) or "Hm, north.</think>\n\nYes.")
    with served(pic) as server:
        for stream in (False, True):
            message = create(server, stream=stream).choices[0].message
            assert (message.reasoning_content, message.content) == ("Hm, north.", "Yes.")
        assert [item.type for item in server.client.responses.create(model="", input="?").output] == [
            "reasoning",
            "message",
        ]
        create(server, [*ASKED, {"role": "assistant", "content": "<think>Old idea.</think>No."}, *ASKED])
        assert "Old idea" not in prompts[-1]
        parsed = server.client.chat.completions.parse(model="any", messages=ASKED, response_format=Place)
        assert parsed.choices[0].message.parsed and prompts[-1].endswith("</think>\n\n")
