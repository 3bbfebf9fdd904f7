"""The drafters, which propose draft tokens. `base.py` is their interface, and `select.py` builds one."""
