"""A tool round trip with one client at its defaults: `python round_trips.py CLIENT whole|streamed`.

This runs in the clients' own environment, whose variables name the server. It prints what happened as JSON.
"""

import asyncio
import json
import os
import sys
from functools import partial

MODEL, QUESTION = "granite", "What is the weather in Oslo?"
cities, strangers = [], []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "Snow, and 17 degrees below zero."


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": get_weather.__doc__, "parameters": SCHEMA}


def chat_loop(ask):
    messages = [{"role": "user", "content": QUESTION}]
    settings = {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    messages.append(message := ask(**settings).choices[0].message)
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ask(**settings).choices[0].message.content


def openai_chat(streamed):
    import openai

    completions = openai.OpenAI().chat.completions

    def ask(**settings):
        if not streamed:
            return completions.create(model=MODEL, **settings)
        with completions.stream(model=MODEL, **settings) as stream:
            return stream.get_final_completion()

    return chat_loop(ask)


def openai_responses(streamed):
    import openai

    responses = openai.OpenAI().responses

    def ask(**settings):
        settings |= {"model": MODEL, "tools": [{"type": "function", **FUNCTION}]}
        if not streamed:
            return responses.create(**settings)
        with responses.stream(**settings) as stream:
            return stream.get_final_response()

    first = ask(input=QUESTION)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": get_weather(**json.loads(item.arguments))}
        for item in first.output
        if item.type == "function_call"
    ]
    return ask(input=results, previous_response_id=first.id).output_text


def anthropic_runner(streamed):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        tools=[anthropic.beta_tool(get_weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=streamed,
    )
    return runner.until_done().content[0].text


def pydantic_agent(provider, streamed):
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{MODEL}", tools=[get_weather])

    async def stream():
        async with agent.run_stream(QUESTION) as run:
            return "".join([text async for text in run.stream_text(delta=True)])

    return asyncio.run(stream()) if streamed else agent.run_sync(QUESTION).output


def openai_agent(streamed):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", model=MODEL, tools=[function_tool(get_weather)])

    async def stream():
        events = Runner.run_streamed(agent, QUESTION).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")

    return asyncio.run(stream()) if streamed else Runner.run_sync(agent, QUESTION).final_output


def langchain_agent(provider, streamed, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(f"{provider}:{MODEL}", **options), tools=[get_weather])
    if not streamed:
        return agent.invoke({"messages": QUESTION})["messages"][-1].text
    chunks = agent.stream({"messages": QUESTION}, stream_mode="messages")
    return "".join(chunk.text for chunk, _ in chunks if chunk.type == "AIMessageChunk")


def litellm_completion(provider, streamed):
    import litellm

    def ask(**settings):
        reply = litellm.completion(model=f"{provider}/{MODEL}", stream=streamed, **settings)
        return litellm.stream_chunk_builder(list(reply)) if streamed else reply

    return chat_loop(ask)


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_runner,
    "pydantic-ai": partial(pydantic_agent, "openai"),
    "pydantic-ai-anthropic": partial(pydantic_agent, "anthropic"),
    "openai-agents": openai_agent,
    "langchain": partial(langchain_agent, "openai"),
    "langchain-responses": partial(langchain_agent, "openai", use_responses_api=True),
    "langchain-anthropic": partial(langchain_agent, "anthropic"),
    "litellm": partial(litellm_completion, "openai"),
    "litellm-anthropic": partial(litellm_completion, "anthropic"),
}


def keep_to_loopback(event, arguments):
    """Noted as well as refused, since telemetry swallows its errors."""
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if os.fsdecode(host or "localhost") not in ("127.0.0.1", "localhost", "::1"):
            strangers.append(os.fsdecode(host))
            raise OSError(f"{host} is not on loopback.")


if __name__ == "__main__":
    sys.addaudithook(keep_to_loopback)
    answer = CLIENTS[sys.argv[1]](sys.argv[2] == "streamed")
    print(json.dumps({"answer": answer, "cities": cities, "strangers": strangers}))
