from earmark.orchestrator._budget.pricelist import parse_models


def test_the_private_parser_of_genai_prices_still_reads_a_model():
    [model] = parse_models([{"id": "m", "match": {"equals": "m"}, "prices": {"input_mtok": 3, "output_mtok": 15}}])
    assert (model.is_match("m"), model.prices.input_mtok, model.prices.output_mtok) == (True, 3, 15)
