"""Files that are named by URLs.

`Files` asks `ranges` for bytes. That turns them into few requests, which `client` runs and repeats. One request
is the work of a `backend`: `web`, `s3`, `clouds` or, for any other protocol, `generic`. Importing any of these
loads fsspec.
"""
