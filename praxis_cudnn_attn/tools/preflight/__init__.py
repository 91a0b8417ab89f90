"""What to know before launching a job: the logic of `explain`, `verify` and `doctor`.

`doctor` must load where nothing else does, so this package applies no fix for Paxml. Call
`compat.apply()` before importing any other module of it.
"""
