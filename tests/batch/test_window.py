from shoal.batch.dispatcher import RowDispatcher
from shoal.batch.rows import Row


def test_rows_with_many_choices_make_a_shorter_window():
    def window_of(**body):
        rows = (Row(line, 50, "", str(line), "/v1/completions", body) for line in range(5000))
        return len(RowDispatcher(None, 4096, print)._read_window(rows))

    assert window_of(prompt=[1] * 100) == window_of(prompt="a", n="bad") == 4096
    assert window_of(prompt=["a"] * 16, n=128) == window_of(input=[[1]] * 2048) == 33
