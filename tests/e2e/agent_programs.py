"""Agents that call a tool and then answer. `python agent_programs.py NAME MODEL` runs one.

They run in an environment of their own, and find the server as its clients do: by variables.
"""

import asyncio
import json
import sys

QUESTION = "What is the weather in Paris?"
INSTRUCTIONS = "You are a helpful assistant."
calls = []


def get_weather(city: str) -> str:
    """Returns the current weather in a city."""
    calls.append(city)
    # SmolLM2 was not trained on tool results. Unless it is told to answer, it repeats its call.
    return f"It is 37 degrees and hailing in {city}. Tell the user so in one plain sentence."


def openai_agents(model, streamed=False):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", instructions=INSTRUCTIONS, tools=[function_tool(get_weather)])

    async def stream():
        result = Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    return (asyncio.run(stream()) if streamed else Runner.run_sync(agent, QUESTION)).final_output


def langchain(model, provider, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    chat = init_chat_model(model, model_provider=provider, **options)
    agent = create_agent(chat, tools=[get_weather], system_prompt=INSTRUCTIONS)
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


PROGRAMS = {
    "openai-agents": openai_agents,
    "openai-agents-streamed": lambda model: openai_agents(model, streamed=True),
    "langchain-chat": lambda model: langchain(model, "openai"),
    "langchain-responses": lambda model: langchain(model, "openai", use_responses_api=True),
    "langchain-messages": lambda model: langchain(model, "anthropic", max_tokens=200),
}

if __name__ == "__main__":
    print(json.dumps({"answer": PROGRAMS[sys.argv[1]](sys.argv[2]), "calls": calls}))
