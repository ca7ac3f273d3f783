"""Compatibility with LMCache. All knowledge of LMCache's names is in this package.

An *option* is one of LMCache's names with its value, and a *setting* is one of kvloom's. Options become settings in
three steps:

1. `sources` collects them from the environment, the connector's keys and the command line.
2. `tables` gives each name a rule, of a kind that `rules` defines. `unknown_names` handles a name that has none.
3. `translation` applies the rules. It calls `values` to convert a single value, `composite` where several options
   make up one setting, and `tiers` to build a tier's URL.

`request_options` and `http_routes` serve LMCache's API while kvloom runs.
"""
