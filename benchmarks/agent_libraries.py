"""Has two agent libraries do a task of two tool calls on a running server, through the Responses and Messages APIs.

Usage: python benchmarks/agent_libraries.py [URL]     The default is http://127.0.0.1:8000.

It needs `openai-agents` and `pydantic-ai-slim[anthropic,openai]`, but not pagedmoe. Tracing is off, so nothing goes to
any other server. The task is model-written.
"""

import asyncio
import os
import sys
from importlib import metadata

import agents
import openai
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
KEY = os.environ.get("PAGEDMOE_API_KEY", "none")
TASK = "What is the weather in Boston and in Paris right now?"
CELSIUS = {"Boston": 17, "Paris": 23}

asked: list[str] = []


def get_weather(city: str) -> dict:
    """Get the current weather in a city."""
    asked.append(city)
    return {"city": city, "celsius": CELSIUS.get(city)}


async def with_openai_agents(name: str, streamed: bool) -> str:
    model = agents.OpenAIResponsesModel(name, openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY))
    settings = agents.ModelSettings(temperature=0, max_tokens=200)
    agent = agents.Agent("weather", model=model, tools=[agents.function_tool(get_weather)], model_settings=settings)
    if not streamed:
        return (await agents.Runner.run(agent, TASK)).final_output
    run = agents.Runner.run_streamed(agent, TASK)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def with_pydantic_ai(model: object, streamed: bool) -> str:
    async def read(_: object, events: object) -> None:
        async for _ in events:
            pass

    settings = {"max_tokens": 200, "extra_body": {"temperature": 0}}
    agent = pydantic_ai.Agent(model, tools=[get_weather], model_settings=settings)
    return (await agent.run(TASK, event_stream_handler=read if streamed else None)).output


async def main() -> bool:
    agents.set_tracing_disabled(True)
    pydantic_ai.Agent.instrument_all(False)
    name = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).models.list().data[0].id
    responses = OpenAIResponsesModel(name, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    messages = AnthropicModel(name, provider=AnthropicProvider(base_url=URL, api_key=KEY))
    trials = [
        ("openai-agents", "Responses", with_openai_agents, name),
        ("pydantic-ai-slim", "Responses", with_pydantic_ai, responses),
        ("pydantic-ai-slim", "Messages", with_pydantic_ai, messages),
    ]
    results = []
    for library, api, run, model in trials:
        for streamed in (False, True):
            asked.clear()
            answer = await run(model, streamed)
            results.append(sorted(asked) == sorted(CELSIUS) and all(str(x) in answer for x in CELSIUS.values()))
            how = f"{library} {metadata.version(library)}, {api}{', streamed' * streamed}"
            print(f"{'done' if results[-1] else 'FAILED'}: {how}: asked for {asked}, and said {answer!r}")
    return all(results)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
