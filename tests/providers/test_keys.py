"""A key from the environment goes only where it belongs."""

import pytest

from repertory.actors import Agent, Harness, ModelError
from repertory.extensions import provider_for
from support.fake_models import PROTOCOLS, FakeModels, Raw, ask, error

VENDORS = ["OPENAI", "ANTHROPIC", "OPENROUTER", "GEMINI", "OLLAMA", "LLAMA"]


@pytest.fixture(autouse=True)
def vendors_keys(no_real_accounts, monkeypatch):
    for vendor in VENDORS:
        monkeypatch.setenv(f"{vendor}_API_KEY", f"hush-{vendor}")


def vendor_and_address(server, protocol):
    return ("ANTHROPIC", server.url) if protocol == "anthropic" else ("OPENAI", f"{server.url}/v1")


async def test_another_address_gets_no_key_and_its_refusal_says_how_to_send_one(server, protocol):
    server.default = error(401, "Who?")
    with pytest.raises(ModelError, match="name its variable in key_variable"):
        await ask(server.provider(protocol, api_key=None))
    assert "hush" not in str(server.requests[0].headers)


@pytest.mark.parametrize(
    "name", ["openai", "anthropic", "openrouter", "gemini", "ollama", "llama.cpp", "OpenAI", "llama"]
)
async def test_a_preset_at_another_address_gets_no_key(server, name):
    await ask(provider_for(f"{name}/m", vendor_and_address(server, name)[1]))
    assert "hush" not in str(server.requests[0].headers)


@pytest.mark.parametrize("how", ["key_variable", "address variable", "vendor's address"])
async def test_the_key_goes_to_its_vendor_or_where_the_app_says(server, protocol, monkeypatch, how):
    vendor, address = vendor_and_address(server, protocol)
    if how == "address variable":
        monkeypatch.setenv(f"{vendor}_BASE_URL", address)
    elif how == "vendor's address":
        monkeypatch.setattr(PROTOCOLS[protocol], "_vendor_url", address)
    options = {"key_variable": f"{vendor}_API_KEY"} if how == "key_variable" else {}
    await ask(PROTOCOLS[protocol](address + "/", **options))
    assert f"hush-{vendor}" in str(server.requests[0].headers)


@pytest.mark.parametrize("name", ["openai", "anthropic"])
async def test_a_presets_key_follows_its_address_variable_only(server, monkeypatch, name):
    vendor, address = vendor_and_address(server, name)
    monkeypatch.setenv(f"{vendor}_BASE_URL", address)
    await ask(provider_for(f"{name}/m"))
    async with FakeModels() as other:
        await ask(provider_for(f"{name}/m", vendor_and_address(other, name)[1]))
    assert ["hush" in str(each.requests[0].headers) for each in (server, other)] == [True, False]


async def test_a_server_of_the_apps_own_naming_gets_the_key_of_that_name(server, monkeypatch):
    monkeypatch.setenv("MY_HOST_API_KEY", "mine")
    await ask(provider_for("my-host/m", f"{server.url}/v1"))
    assert server.requests[0].headers["authorization"] == "Bearer mine"


async def test_a_redirect_is_not_followed(server, protocol):
    async with FakeModels() as other:
        server.default = Raw(status=307, headers={"location": f"{other.url}/v1/messages"})
        with pytest.raises(ModelError, match=r"answered 307.*Check base_url"):
            await ask(server.provider(protocol))
    assert other.connections == 0


async def test_a_key_comes_from_the_conversations_metadata_and_is_not_stored(server, protocol, tmp_path):
    vault = {"acme": "sk-acme-0123456789", "beta": "sk-beta-0123456789"}

    async def key_of(metadata):
        return vault.get(metadata["tenant"])

    server.replies.append(error(401, f"The key {vault['acme']} is wrong."))
    providers = {"p": server.provider(protocol, key_of)}
    async with Harness(tmp_path / "agents.db", providers=providers, agent=Agent("p/m")) as harness:
        chats = [await harness.conversation(name, metadata={"tenant": name}) for name in ("acme", "beta", "nobody")]
        acme, beta, nobody = [await (await chat.submit("Hi", metadata={"tenant": "beta"})).wait() for chat in chats]
    assert ("The key [key] is wrong" in acme.detail, beta.text, "found no key" in nobody.detail) == (True, "ok", True)
    sent = [each.headers.get("x-api-key") or each.headers["authorization"].split()[1] for each in server.requests]
    assert sent == list(vault.values())
    assert not any(b"0123456789" in path.read_bytes() for path in tmp_path.iterdir())
