"""GEMMs in every weight format."""
