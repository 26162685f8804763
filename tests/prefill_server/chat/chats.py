"""Tools and conversations, shared by the template and grammar tests."""

import json
import re

SCHEMAS = {
    "set_light": {
        "properties": {"colour": {"$ref": "#/$defs/colour"}, "on": {"type": "boolean"}},
        "required": ["colour"],
        "$defs": {"colour": {"enum": ["red", "grün"]}},
    },
    "now": {},
}
TOOLS = [{"name": name, "parameters": json.dumps(schema)} for name, schema in SCHEMAS.items()]
ASK = [{"role": "user", "content": "hi"}]

TIDES = {
    "name": "tide_table",
    "description": "Gives the next high tide",
    "parameters": json.dumps(
        {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A harbour"}},
            "required": ["port"],
        }
    ),
}
AWKWARD_TOOL = {
    "name": "moon_phase",
    "parameters": json.dumps({"properties": {"zone": {"type": ["string", "null"]}, "year": {}}}),
}
ZONE = {"type": "object", "properties": {"WordZone": {"type": "string"}}}
INDIRECT_SCHEMAS = {
    "a schema behind a $ref": {"$ref": "#/$defs/A", "$defs": {"A": ZONE}},
    "a union of schemas": {"anyOf": [ZONE, {"type": "object", "properties": {}}]},
}


def say(role, word):
    return {"role": role, "content": f"Word{word} is here."}


def calls(*ports, text="", arguments='{"port": "Word%s"}', ids="call_5f1c2a9e77d04b1e%s"):
    made = [{"id": ids % it, "name": "tide_table", "arguments": arguments % it} for it in ports]
    return {"role": "assistant", "content": text, "tool_calls": made}


def result(port, ids="call_5f1c2a9e77d04b1e%s"):
    return say("tool", f"Result{port}") | {"tool_call_id": ids % port}


SYSTEM, USER, ANSWER, LATER = (
    say(*it) for it in (("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "L"))
)
ROUND, SECOND_ROUND = [calls("P"), result("P")], [calls("Q"), result("Q")]
WITHOUT_TOOLS = {
    "one question": [USER],
    "a dialogue": [SYSTEM, USER, ANSWER, LATER],
    "developer": [say("developer", "D"), USER],
    "system and developer": [SYSTEM, say("developer", "D"), USER],
    "two system messages": [SYSTEM, say("system", "T"), USER],
    "only a system message": [SYSTEM],
    "a late system message": [SYSTEM, USER, ANSWER, say("system", "T"), LATER],
    "a last developer message": [USER, say("developer", "D")],
    "repeated roles": [USER, say("user", "V"), ANSWER, say("assistant", "B"), LATER],
    "the assistant starts": [SYSTEM, ANSWER, USER],
    "an empty answer": [USER, {"role": "assistant"}, LATER],
    "text parts": [{"role": "user", "parts": [{"text": "WordX"}, {"text": "WordY"}]}],
    "calls but no tools": [USER, *ROUND, ANSWER, LATER],
}
WITH_TOOLS = {
    "tools": [USER],
    "tools and system": [SYSTEM, USER],
    "tools and developer": [say("developer", "D"), USER],
    "a result": [USER, *ROUND],
    "a result and system": [SYSTEM, USER, *ROUND],
    "short ids": [USER, calls("P", ids="abcd1234%s"), result("P", ids="abcd1234%s")],
    "no ids": [USER, calls("P", ids="%.0s"), result("P", ids="%.0s")],
    "two rounds": [USER, *ROUND, *SECOND_ROUND, ANSWER, LATER],
    "parallel calls": [USER, calls("P", "Q"), result("Q"), result("P")],
    "text beside calls": [USER, calls("P", text="WordText"), result("P"), ANSWER, LATER],
    "a question after a result": [USER, *ROUND, LATER],
    "an unanswered call": [USER, calls("P"), LATER],
    "a result without its call": [USER, ANSWER, result("P")],
    "broken arguments": [USER, calls("P", arguments='{"port": "Word%s'), result("P")],
    "a list of arguments": [USER, calls("P", arguments='["Word%s"]'), result("P")],
    "no arguments": [USER, calls("P", arguments="%.0s"), result("P")],
}
# Each word that starts with "Word", and each tool's name, must reach the prompt.
CONVERSATIONS = {
    **{name: {"messages": it} for name, it in WITHOUT_TOOLS.items()},
    **{name: {"messages": it, "tools": [TIDES]} for name, it in WITH_TOOLS.items()},
    **{
        name: {"messages": [USER], "tools": [{"name": "moon_phase", "parameters": json.dumps(it)}]}
        for name, it in INDIRECT_SCHEMAS.items()
    },
    "an awkward schema": {"messages": [SYSTEM, USER], "tools": [TIDES, AWKWARD_TOOL]},
}


def missing_words(chat, prompt):
    words = re.findall(r"Word\w+|tide_table|moon_phase", json.dumps(chat))
    return sorted({word for word in words if word not in prompt})
