"""`shoal batch`: offline inference over OpenAI batch files. A job can be killed at any moment, and resumes.

A row is one request of the input file, and a result is one line of the output.

    rows.py         reads and validates the input
    ledger.py       matches the output's results to the rows, to find those that are still to do
    dispatcher.py   submits those rows to the engine, sorted by prefix
    results.py      the format of a result
    output.py       where results go: a local file, or a folder in an object store
    writer_lock.py  keeps other jobs out of such a folder, with the writes of conditional.py
    job.py          runs all of these
"""
