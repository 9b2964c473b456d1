"""Delivering queued writes to Hindsight, one operation at a time.

1. `schedule/policy.py` says what may go, and `schedule/batches.py` adds documents to it.
2. `prepare.py` forms the request. `deliver.py` commits the operation, submits it and polls it.
3. `settle.py` reads its documents. `judge.py` says what became of each run, and `failures.py` whether to wait, split
   or set aside. One transaction records that, with its entry in `ledger.py`.

A lock for each bank keeps the drain from starting or recording an operation during a client's delete or patch. Retains
and reads never take it.
"""
