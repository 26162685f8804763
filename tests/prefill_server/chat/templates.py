"""Small chat templates, each with a habit that some real model's template has."""

from prefill_server.chat import tool_formats as formats

# The keys are those of `CALLS`. Harmony is more than a way to write calls, and has its own tests.
FORMATS = {it.name: it for it in formats.FORMATS if it.name not in ("mistral", "harmony")} | {
    "mistral list": formats.MISTRAL_LIST,
    "mistral args": formats.MISTRAL_ARGS,
    "mistral call_id": formats.MISTRAL_CALL_ID,
}
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</>{% endif %}"
HERMES_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
FAIL = "{{ raise_exception('not allowed') }}"


def turns(call=HERMES_CALL, *, check="", text="{{ m.content }}", only="true", head=TOOLS):
    """A template that renders each message for which `only` holds, and fails if `check` does."""
    refusal = f"{{% if {check} %}}{FAIL}{{% endif %}}" if check else ""
    calls = f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}" if call else ""
    body = f"{refusal}<{{{{ m.role }}}}>{text}{calls}</>"
    return f"{head}{{% for m in messages if {only} %}}{body}{{% endfor %}}{PROMPT}"


def each_argument(text):
    value = "{{ v if v is string else v | tojson }}"
    body = text.replace("KEY", "{{ k }}").replace("VALUE", value)
    return f"{{% for k, v in c.function.arguments | items %}}{body}{{% endfor %}}"


def deepseek(text):
    """Spells `<a b>` as DeepSeek spells its markers."""
    for name in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"<{name}>", f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581"))
    return text


NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
STRING = "{{ '' + c.function.arguments }}"
NINE = "{% if c.id | length != 9 %}" + FAIL + "{% endif %}"
# Templates that skip tool use when they check that user and assistant take turns.
TURN_CHECK = (
    "{% for m in messages if m.role not in ['system', 'tool'] and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}" + FAIL + "{% endif %}{% endfor %}"
)
HABITS = {
    "takes everything": turns(),
    "strict turns": turns("", check="m.role != loop.cycle('user', 'assistant')", head=""),
    "strict turns around tool use": turns(head=TURN_CHECK + TOOLS),
    "drops other roles": turns(
        "", only="m.role in ['system', 'user', 'assistant']", head="developer"
    ),
    "has no system role": turns(check="m.role in ['system', 'developer']"),
    "system only first": turns(check="m.role == 'system' and not loop.first"),
    "keeps the last system message": turns(
        only="m.role != 'system'",
        head=TOOLS + "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content"
        " if messages | selectattr('role', 'eq', 'system') | list }}",
    ),
    "system only before a question": turns(
        only="m.role != 'system' or messages[-1].role == 'user'"
    ),
    "tools in a message": turns("", text="{{ m.content }}{{ m.tools or '' }}", head=""),
    "calls need null content": turns(
        "{% if m.content is none %}" + NAME + STRING + "{% endif %}", text="{{ m.content or '' }}"
    ),
    "arguments as items": turns(NAME + each_argument("KEY=VALUE")),
    "skips other arguments": turns(
        NAME + "{% if c.function.arguments is mapping %}" + JSON + "{% endif %}"
    ),
    "nine-character ids": turns(
        NINE + "{{ c.id }}" + HERMES_CALL,
        check="m.role == 'tool' and m.tool_call_id | length != 9",
        text="{{ m.tool_call_id }}{{ m.content }}",
    ),
    "one call a turn": turns(check="m.tool_calls and m.tool_calls | length > 1"),
    "only the first call": turns("{% if loop.first %}" + HERMES_CALL + "{% endif %}"),
    "drops text beside calls": turns(text="{{ '' if m.tool_calls else m.content }}"),
    "results need names": turns(check="m.role == 'tool' and not m.name"),
    "refuses empty answers": turns(
        check="m.role == 'assistant' and not (m.content or m.tool_calls)"
    ),
    "answers need reasoning": turns(check="m.role == 'assistant' and m.thinking is undefined"),
    "content as parts": turns(text="{% for p in m.content %}{{ p.text }}{% endfor %}"),
    "always loops over tools": turns(head="{% for t in tools %}{{ t | tojson }}{% endfor %}"),
    "fails on some schemas": turns(
        head="{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for k, p in t.function.parameters.properties | items %}{{ k + p.type }}"
        "{% endfor %}{% endfor %}"
    ),
    "named templates": {"default": turns("", head=""), "tool_use": turns(check="not tools")},
}
CALLS = {
    "hermes": HERMES_CALL,
    "llama3_json": '{"name": "' + NAME + '", "parameters": ' + JSON + "}",
    "mistral list": NINE + "[TOOL_CALLS][{{ c.function | tojson }}]",
    "mistral args": "[TOOL_CALLS]" + NAME + "[ARGS]" + JSON,
    "mistral call_id": NINE + "[TOOL_CALLS]" + NAME + "[CALL_ID]{{ c.id }}[ARGS]" + JSON,
    "qwen3_coder": "<tool_call>\n<function=" + NAME + ">\n"
    + each_argument("<parameter=KEY>\nVALUE\n</parameter>\n") + "</function>\n</tool_call>",
    "glm45": "<tool_call>" + NAME + "\n"
    + each_argument("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n") + "</tool_call>",
    "glm47": "<tool_call>" + NAME
    + each_argument("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>") + "</tool_call>",
    "deepseek_v3": deepseek(
        f"<calls begin><call begin>function<sep>{NAME}\n```json\n{STRING}\n```<call end><calls end>"
    ),
    "deepseek_v31": deepseek(f"<calls begin><call begin>{NAME}<sep>{STRING}<call end><calls end>"),
}  # fmt: skip
