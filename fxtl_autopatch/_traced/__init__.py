"""Code that Dynamo may trace into a graph. It is kept from all other code of this package."""
