"""Functions for a grammar's process to run. The module is light, since importing it counts against a job's time."""

import os


def note_call(path, _):
    with open(path, "a") as file:
        print(os.getpid(), file=file)
    return 'start: "a"'


def note_and_spin(path, tokenizer):
    note_call(path, tokenizer)
    while True:
        pass


def allocate(size, _):
    return bytes(size)
