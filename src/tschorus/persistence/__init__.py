"""The model file format: the container, the encoding of records, and migrations from earlier formats."""
