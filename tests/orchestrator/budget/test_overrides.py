import pytest

from earmark.orchestrator import SetupError
from earmark.orchestrator.planning import load_prices, price_of


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff["openai-chat:m"]\r\ninput = 0.5\r\noutput = 1.5\r\ncontext_window = 128_000\r\n',
        '[" OpenAI-Chat: m "]\nInput =\u00a0"$0.50"\noutput = "1.50"\n"Context Window" = "128k"',
        '"openai-chat:m" = { input = 0.50, output = 1.5, context-window = "128,000" }',
    ],
)
def test_own_prices_are_read_as_people_save_them(tmp_path, text):
    (path := tmp_path / "prices.toml").write_bytes(text.encode())
    price = price_of("openai-chat:m", load_prices(path))
    assert (price.bands[0].input, price.bands[0].output, price.context_window) == (0.5, 1.5, 128_000)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('["openai:m"]\ninput = 3e-6\noutput = 1.5e-5', "looks like a price per token"),
        ('["openai:m"]\ninput = 1\noutput = 2\n["OpenAI:m"]\ninput = 0\noutput = 0', "two tables"),
        ('["openai:m"]\ninput = 0,50\noutput = 2', r"line 2.*'input = 0,50'"),
        ('```toml\n["openai:m"]', "'```toml'"),
        ('["openai:m"]\ninput = "0,50"\noutput = 2', "ambiguous"),
        ('["openai:m"]\ninput = 1\nouput = 2', "use output"),
        ('["openai:m"]\ninput = 1\noutput = 2\ncontext_window = "128.000"', "ambiguous"),
        ("[gpt-4.1]\ninput = 1\noutput = 2", "with the quotes"),
    ],
)
def test_a_fault_in_own_prices_is_named(tmp_path, text, said):
    (path := tmp_path / "prices.toml").write_text(text)
    with pytest.raises(SetupError, match=said):
        load_prices(path)
