collect_ignore = ["peer_cases.py"]  # Only the conformance runner can import it.
