"""Debug mode, which is a driver that stands in front of another and checks the calls that go through it.

`debugger` is that driver, and `interceptors` has what it does for each call. They share a `monitor`, which
holds the `ledger` of all that was made and freed. `kernels` runs checked launches, with the PTX that
`rewrite` made, and `ordering` finds races between streams.
"""
