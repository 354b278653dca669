"""`watch`: the parts of jaxstats, put together around a user's step."""
