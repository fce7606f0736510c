"""A tool loop through each official SDK. As a program, it is a harness: sdk_clients.py API whole|stream."""

import json
import subprocess
import sys

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
QUESTION = {"role": "user", "content": "Fix calc.py."}


def chat(run, streams, **client):
    import openai

    completions = openai.OpenAI(max_retries=0, **client).chat.completions
    request = {"model": "policy", "messages": [QUESTION]}
    request["tools"] = [{"type": "function", "function": {"name": "bash", "description": "", "parameters": SCHEMA}}]
    while True:
        if streams:
            with completions.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = completions.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        request["messages"].append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            output = run(**json.loads(call.function.arguments))
            request["messages"].append({"role": "tool", "tool_call_id": call.id, "content": output})


def responses(run, streams, **client):
    import openai

    api = openai.OpenAI(max_retries=0, **client).responses
    request = {"model": "policy", "instructions": "Be brief.", "input": [QUESTION], "store": False}
    request["tools"] = [{"type": "function", "name": "bash", "parameters": SCHEMA}, {"type": "web_search"}]
    while True:
        if streams:
            with api.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = api.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        request["input"] += [item.model_dump(exclude_none=True) for item in response.output]
        for call in calls:
            output = run(**json.loads(call.arguments))
            request["input"].append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def messages(run, streams, **client):
    import anthropic

    api = anthropic.Anthropic(max_retries=0, **client).messages
    request = {"model": "policy", "system": "Be brief.", "messages": [QUESTION]}
    request["tools"] = [{"name": "bash", "input_schema": SCHEMA}]
    while True:
        counted = api.count_tokens(**request).input_tokens
        if streams:
            with api.stream(**request, max_tokens=400) as stream:
                message = stream.get_final_message()
        else:
            message = api.create(**request, max_tokens=400)
        assert message.usage.input_tokens == counted
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": run(**call.input)} for call in calls]
        request["messages"] += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


if __name__ == "__main__":
    print(globals()[sys.argv[1]](lambda command: subprocess.getoutput(command), sys.argv[2] == "stream"))
