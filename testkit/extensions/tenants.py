"""A tenant extension, which runs inside Hindsight. `HINDSIGHT_API_TENANT_KEYS` is `KEY=SCHEMA`, for each key."""

from hindsight_api.extensions.tenant import AuthenticationError, Tenant, TenantContext, TenantExtension


class Tenants(TenantExtension):
    def __init__(self, config):
        super().__init__(config)
        self._schemas = dict(pair.split("=") for pair in config["keys"].split())

    async def authenticate(self, context):
        if context.api_key not in self._schemas:
            raise AuthenticationError("Invalid API key")
        return TenantContext(schema_name=self._schemas[context.api_key])

    async def list_tenants(self):
        return [Tenant(schema=schema) for schema in set(self._schemas.values())]
