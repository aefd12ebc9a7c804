"""One model over several processes: process groups and their collectives, and how the processes step together."""
