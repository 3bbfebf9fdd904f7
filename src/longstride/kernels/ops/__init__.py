"""The operations that back ends implement."""
