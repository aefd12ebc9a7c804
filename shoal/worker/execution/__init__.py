"""Execution: carries out the scheduler's steps on a device, from staging their inputs to sampling their tokens."""
