# One process can hold only one SGLang, so `test_each_version.py` runs this folder in a process for each.
collect_ignore = ["in_sglang"]
