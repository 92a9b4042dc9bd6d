"""The providers that every runtime and gateway starts with."""

from dataclasses import replace

from earmark.orchestrator.providers.provider import Provider

ANTHROPIC = Provider(
    prefix="anthropic",
    wire_format="anthropic",
    default_url="https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    key_variable="ANTHROPIC_API_KEY",
    uses_sdk_environment=True,
    price_list="anthropic",
    regional_surcharge="0.1",
    standard_tier="standard_only",
    counts_tokens=True,
)

OPENAI = Provider(
    prefix="openai",
    wire_format="openai",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variable="OPENAI_API_KEY",
    uses_sdk_environment=True,
    price_list="openai",
    regional_surcharge="0.1",
    regional_subdomains=True,
    standard_tier="default",
    flex_tier="flex",
    routes_cache=True,
    counts_tokens=True,
)

OPENAI_CHAT = replace(OPENAI, prefix="openai-chat", wire_format="openai-chat", same_host_as="openai")

BEDROCK = Provider(
    prefix="bedrock", wire_format="anthropic", url_variable="ANTHROPIC_BEDROCK_BASE_URL", price_list="aws"
)

VERTEX = Provider(
    prefix="vertex", wire_format="anthropic", url_variable="ANTHROPIC_VERTEX_BASE_URL", price_list="google"
)

FOUNDRY = Provider(
    prefix="foundry",
    wire_format="anthropic",
    url_variable="ANTHROPIC_FOUNDRY_BASE_URL",
    key_variable="ANTHROPIC_FOUNDRY_API_KEY",
    key_header="x-api-key",
    price_list="anthropic",
)

AZURE = Provider(
    prefix="azure",
    wire_format="openai",
    url_variable="AZURE_OPENAI_ENDPOINT",
    key_variable="AZURE_OPENAI_API_KEY",
    key_header="api-key",
    price_list="openai",
)

AZURE_CHAT = replace(
    AZURE, prefix="azure-chat", wire_format="openai-chat", same_host_as="azure", limit_field="max_completion_tokens"
)

GEMINI = Provider(
    prefix="gemini",
    wire_format="openai-chat",
    default_url="https://generativelanguage.googleapis.com/v1beta/openai",
    key_variable="GEMINI_API_KEY",
    price_list="google",
)

OPENROUTER = Provider(
    prefix="openrouter",
    wire_format="openai-chat",
    default_url="https://openrouter.ai/api/v1",
    key_variable="OPENROUTER_API_KEY",
    price_list="openrouter",
)

DEEPSEEK = Provider(
    prefix="deepseek",
    wire_format="openai-chat",
    default_url="https://api.deepseek.com",
    key_variable="DEEPSEEK_API_KEY",
    price_list="deepseek",
)

GROQ = Provider(
    prefix="groq",
    wire_format="openai-chat",
    default_url="https://api.groq.com/openai/v1",
    key_variable="GROQ_API_KEY",
    price_list="groq",
)

CEREBRAS = Provider(
    prefix="cerebras",
    wire_format="openai-chat",
    default_url="https://api.cerebras.ai/v1",
    key_variable="CEREBRAS_API_KEY",
    price_list="cerebras",
)

MISTRAL = Provider(
    prefix="mistral",
    wire_format="openai-chat",
    default_url="https://api.mistral.ai/v1",
    key_variable="MISTRAL_API_KEY",
    price_list="mistral",
)

XAI = Provider(
    prefix="xai",
    wire_format="openai-chat",
    default_url="https://api.x.ai/v1",
    key_variable="XAI_API_KEY",
    price_list="x-ai",
)

TOGETHER = Provider(
    prefix="together",
    wire_format="openai-chat",
    default_url="https://api.together.xyz/v1",
    key_variable="TOGETHER_API_KEY",
    price_list="together",
)

FIREWORKS = Provider(
    prefix="fireworks",
    wire_format="openai-chat",
    default_url="https://api.fireworks.ai/inference/v1",
    key_variable="FIREWORKS_API_KEY",
    price_list="fireworks",
)

OLLAMA = Provider(
    prefix="ollama",
    wire_format="openai-chat",
    default_url="http://localhost:11434/v1",
    url_variable="OLLAMA_BASE_URL",
    key_variable="OLLAMA_API_KEY",
    is_local=True,
)

VLLM = Provider(
    prefix="vllm",
    wire_format="openai-chat",
    default_url="http://localhost:8000/v1",
    url_variable="VLLM_BASE_URL",
    key_variable="VLLM_API_KEY",
    is_local=True,
)

BUILT_IN = {
    provider.prefix: provider
    for provider in (
        *(ANTHROPIC, OPENAI, OPENAI_CHAT),
        *(BEDROCK, VERTEX, FOUNDRY, AZURE, AZURE_CHAT),
        *(GEMINI, OPENROUTER, DEEPSEEK, GROQ, CEREBRAS, MISTRAL, XAI, TOGETHER, FIREWORKS),
        *(OLLAMA, VLLM),
    )
}


def likely_prefix(model: str) -> str:
    """For advice on a name that lacks its prefix."""
    return (ANTHROPIC if "claude" in model.lower() else OPENAI).prefix
