"""A LiteLLM proxy hook: sends the caller's team as the tenant, and forwards Retry-After."""

from contextvars import ContextVar

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

TENANT = "x-headway-tenant"
# The team is kept out of the request's data, which a client can modify. Health checks have no team.
team = ContextVar("team", default="default")


class Hook(CustomLogger):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        if not user_api_key_dict.team_id:
            raise HTTPException(403, "This key belongs to no team.")
        team.set(user_api_key_dict.team_id)
        return data

    async def async_pre_call_deployment_hook(self, kwargs, call_type):
        """Runs before each attempt, since a client's `fallbacks` can bring their own headers."""
        kwargs.pop("provider_specific_header", None)
        for field in ("headers", "extra_headers"):
            given = kwargs.get(field) or {}
            kwargs[field] = {name: given[name] for name in given if name.lower() != TENANT}
            kwargs[field][TENANT] = team.get()
        return kwargs

    async def async_post_call_failure_hook(self, request_data, original_exception, *_, **__):
        given = getattr(original_exception, "litellm_response_headers", None) or {}
        waits = {name: given[name] for name in ("retry-after", "retry-after-ms") if name in given}
        if waits and original_exception.status_code == 429:
            return HTTPException(429, original_exception.message, waits)
        return None


hook = Hook()
