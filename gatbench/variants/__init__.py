"""The variants: implementations of the `attend` contract, which `registry` describes."""
