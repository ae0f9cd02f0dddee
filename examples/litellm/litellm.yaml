# The LiteLLM proxy in front of Headway: see docs/litellm.md.
# For virtual keys, LiteLLM reads LITELLM_MASTER_KEY and DATABASE_URL from the environment.

model_list:
  - model_name: embed
    litellm_params:
      model: openai/embed
      api_base: os.environ/HEADWAY_URL
      api_key: os.environ/HEADWAY_GATEWAY_KEY
  - model_name: chat
    litellm_params:
      model: openai/chat
      api_base: os.environ/HEADWAY_URL
      api_key: os.environ/HEADWAY_GATEWAY_KEY

litellm_settings:
  callbacks: [headway_hook.hook]
  DEFAULT_MAX_RETRIES: 0 # otherwise the proxy retries embeddings on 429, despite max_retries

router_settings:
  disable_cooldowns: true # a 429 applies to one tenant, not to the deployment
  retry_policy:
    RateLimitErrorRetries: 0 # the client handles Retry-After, not the proxy
