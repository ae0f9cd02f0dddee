"""Small chat templates with the traits of those of well-known families."""

QWEN_LIKE = """
{%- for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content.split('</think>')[-1] }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
    {%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>
{% endif %}"""

LLAMA_LIKE = """
{{- bos_token }}{{ strftime_now('%Y') }}
{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}
        {{- raise_exception('Too late') }}
    {%- endif %}
    {%- if 'tool_calls' in message %}
        {%- set call = message.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
    {%- else %}{% generation %}
{{ 'ipython' if message.role == 'tool' else message.role }}: {{ message.content }}
    {%- endgeneration %}{% endif %}
{% endfor %}
assistant:

"""

# The others share a frame, and write past calls and results as their families do.
FRAME = """
{%- for tool in tools or [] %}{{ tool.function.name + ': ' + DESCRIPTION }}
{% endfor %}
{%- for message in messages %}
    {%- set calls = message.tool_calls or [] %}
    {%- if message.role == 'tool' %}RESULT
    {%- else %}<|im_start|>{{ message.role }}
{{ message.content }}CALLS<|im_end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def _framed(call, result="{{ message.content }}", around=("", ""), mentions=""):
    each = "{% for call in calls %}{% set f = call.function %}" + call + "{% endfor %}"
    calls = "{% if calls %}" + each.join(around) + "{% endif %}"
    frame = FRAME.replace("DESCRIPTION", "tool.function.description | default('')")
    return "{# " + mentions + " #}" + frame.replace("CALLS", calls).replace("RESULT", result)


def _nine(id_):
    return f"{{{{ {id_} if {id_} | length == 9 else raise_exception('An id has 9 characters') }}}}"


MISTRAL_RESULT = "[RESULT]" + _nine("message.tool_call_id") + "={{ message.content }}"
MISTRAL_LIST_LIKE = _framed(
    '{{ (f | tojson)[:-1] }}, "id": "' + _nine("call.id") + '"}{{ "" if loop.last else ", " }}',
    MISTRAL_RESULT,
    ("[TOOL_CALLS][", "]"),
)
MISTRAL_LIKE = _framed(
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]" + _nine("call.id") + "[ARGS]{{ f.arguments | tojson }}",
    MISTRAL_RESULT,
    mentions="[THINK][/THINK]",
)
QWEN_XML_LIKE = _framed(
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    mentions="</think>",
)
GEMMA_LIKE = _framed(
    "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments.items() %}"
    '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>',
    around=(
        "",
        "{% for each in message.tool_responses %}"
        "<|tool_response>{{ each.name }}={{ each.response }}{% endfor %}",
    ),
    mentions="<channel|>",
)
PYTHON_LIKE = _framed(
    "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}={{ value | tojson }}"
    "{% endfor %})",
    around=("<|tool_call_start|>[", "]<|tool_call_end|>"),
)

HARMONY_LIKE = """
{%- for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}
{% endfor %}
{%- set last = namespace(name=none) %}
{%- for message in messages %}
    {%- if 'tool_calls' in message %}
        {%- set f = message.tool_calls[0].function %}{% set last.name = f.name %}
        {%- if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}<|end|>
        {%- endif %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary<|message|>
        {{- f.arguments | tojson }}<|call|>
    {%- elif message.role == 'tool' %}<|start|>{{ last.name }}<|message|>
        {{- message.content }}<|end|>
    {%- elif message.role != 'system' or loop.first %}<|start|>{{ message.role }}<|message|>
        {{- message.content }}<|end|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% endif %}"""

GEMMA_2_LIKE = """
{%- for message in messages %}
    {%- if message.role != ['user', 'assistant'][loop.index0 % 2] %}
        {{- raise_exception('Only users and assistants, by turns') }}
    {%- endif %}{{ message.role }}: {{ message.content }}<end_of_turn>
{% endfor %}
{%- if add_generation_prompt %}assistant:
{% endif %}"""
