"""The Python clients, each as its own guide would have it. This runs in their environment, which has no kvgate.

It takes a client's name, a server's root and a JSON task, and prints a JSON outcome.
"""

import asyncio
import json
import sys
from contextlib import redirect_stdout

KEY, MODEL = "any", "any"


async def agents_sdk(root, question, get_weather):
    from agents import Agent, Runner, function_tool, set_default_openai_client
    from openai import AsyncOpenAI

    set_default_openai_client(AsyncOpenAI(base_url=f"{root}/v1", api_key=KEY))
    run = Runner.run_streamed(Agent(name="Assistant", model=MODEL, tools=[function_tool(get_weather)]), question)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai(root, question, get_weather):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=f"{root}/v1", api_key=KEY))
    async with Agent(model, tools=[get_weather]).run_stream_events(question) as events:
        return [event async for event in events][-1].result.output


async def anthropic_sdk(root, question, get_weather):
    from anthropic import Anthropic, beta_tool

    messages, tools = [{"role": "user", "content": question}], [beta_tool(get_weather)]
    runner = Anthropic(base_url=root, api_key=KEY).beta.messages.tool_runner(
        model=MODEL, max_tokens=1024, messages=messages, tools=tools, stream=True, max_iterations=10
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


async def smolagents(root, question, get_weather):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel(MODEL, api_base=f"{root}/v1", api_key=KEY)
    agent = ToolCallingAgent([tool(get_weather)], model, stream_outputs=True, verbosity_level=-1)
    return str(agent.run(question))


async def langchain(root, question, get_weather):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=MODEL, base_url=f"{root}/v1", api_key=KEY), [get_weather])
    events = agent.stream({"messages": [("user", question)]}, stream_mode=["messages", "values"])
    return [value for mode, value in events if mode == "values"][-1]["messages"][-1].text


def tool_loop(client, root, task):
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city.

        Args:
            city: The name of the city.
        """
        cities.append(city)
        return task["weather"]

    answer = asyncio.run(client(root, task["question"], get_weather))
    return {"cities": cities, "answer": answer}


def langchain_embeddings(root, task):
    from langchain_openai import OpenAIEmbeddings

    return {"vectors": OpenAIEmbeddings(model=MODEL, base_url=f"{root}/v1", api_key=KEY).embed_documents(task["texts"])}


LOOPS = {client.__name__: client for client in (agents_sdk, pydantic_ai, anthropic_sdk, smolagents, langchain)}

if __name__ == "__main__":
    name, root, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    with redirect_stdout(sys.stderr):  # smolagents shows its progress
        outcome = tool_loop(LOOPS[name], root, task) if name in LOOPS else langchain_embeddings(root, task)
    print(json.dumps(outcome))
