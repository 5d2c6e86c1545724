"""The torch engine. `decoder`, `linear`, `batch`, `cpu`, `cuda` and `parity` need only torch and
transformers, so they can be checked on a bare GPU machine."""
