from shoal.cluster.messages import merge_outputs
from shoal.request import Output


def test_each_requests_outputs_are_merged_and_an_error_stays_last():
    outputs = [
        Output("a", 0, [1], 5, [10], prompt_logprobs=[7]),
        Output("b", 3, [2], 0),
        Output("a", 1, [3, 4], 5, [30, 40], finish_reason="stop"),
        error := Output("b", -1, [], 0, finish_reason="failed", error="NaN"),
    ]
    whole = Output("a", 0, [1, 3, 4], 5, [10, 30, 40], [7], "stop")
    assert merge_outputs(outputs) == [whole, Output("b", 3, [2], 0), error]
