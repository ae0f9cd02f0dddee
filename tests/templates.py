"""Small chat templates with the traits of Qwen 3's and of Llama 3's."""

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
