"""A question and two tools, shared by the template and grammar tests."""

import json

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
